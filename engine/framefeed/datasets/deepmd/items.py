"""The runs of one item in one set: checked against the system, or filled with its default."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from framefeed.base.dtypes import COMPLEX, Array, Shape, stored_element, to_numpy, torch_dtype
from framefeed.base.errors import DataError
from framefeed.datasets.constants import constant_run, filled_run
from framefeed.datasets.deepmd.atoms import Atoms
from framefeed.datasets.deepmd.labels import Label, is_hessian
from framefeed.datasets.deepmd.systems import MIXED_TYPES, FrameSet
from framefeed.datasets.runs import conversion, reshaped_run
from framefeed.formats.arrays import StoredArray, require_frame
from framefeed.ops.stages import Recipe, Rows, Sum, Types
from framefeed.plan.column import Run


class _Reading(NamedTuple):
    """How a set's file becomes frames."""

    shape: Shape
    recipe: Recipe
    index_map: Array | None
    aux: int


class Item:
    """Makes the runs of one label. Sets that look alike are worked out once."""

    def __init__(self, key: str, label: Label, dtype: str, summed: bool = False) -> None:
        """With `summed`, frames are the float64 sums of the label over their atoms."""
        self.key, self.label, self._dtype, self._summed = key, label, dtype, summed
        self._readings: dict[tuple[object, ...], _Reading] = {}
        self._defaults: dict[object, Run] = {}
        self._type_sel = label.type_sel if label.atomic else None

    def run(self, frame_set: FrameSet, atoms: Atoms) -> Run:
        array, frames = frame_set.arrays.get(self.key), frame_set.frames
        if array is None or not frames:
            if self.label.must and frames:
                hint = (
                    "If the system is not periodic, add an empty file called nopbc to it."
                    if self.key == "box"
                    else "Check the file's name, or leave out the systems that lack this label."
                )
                raise DataError(
                    f"{frame_set.name} has no {self.key}{frame_set.suffix}, which is mandatory. "
                    + hint
                )
            return self.default(frames, atoms)
        kind = self._kind(atoms), frames, array.shape, array.dtype
        if (reading := self._readings.get(kind)) is None:
            reading = self._readings[kind] = self._reading(array, frames, atoms)
        if not array.size:
            return self.default(frames, atoms, zeros=True)
        shape, recipe, index_map, aux = reading
        if index_map is not None and self._type_sel is None:
            index_map = atoms.order
        return reshaped_run(array, frames, shape, recipe, index_map, aux)

    def _kind(self, atoms: Atoms) -> object:
        """Systems of one kind are read alike, but for the order of their atoms."""
        return (atoms.count, atoms.order is None) if self._type_sel is None else atoms

    def _shape(self, atoms: Atoms, rows: int) -> Shape:
        label = self.label
        width = 9 * atoms.count**2 if is_hessian(label) else label.ndof * label.repeat
        shape = (rows, width) if label.atomic and not is_hessian(label) else (width,)
        require_frame(f"the label {label.name!r}", shape)
        return shape

    def _selection(self, name: str, atoms: Atoms, stored_all: bool) -> tuple[int, Array | None]:
        """How many rows a frame has, and the stored row of each unless it is the same."""
        deliver_all = self.label.output_natoms_for_type_sel
        if self._type_sel is None or (stored_all and deliver_all):
            return atoms.count, atoms.order
        if atoms.mixed:
            raise DataError(
                f"{name} is of mixed type, where the atoms that type_sel picks differ from frame "
                f"to frame. Store {self.key!r} for all atoms, and set "
                "output_natoms_for_type_sel=True."
            )
        return atoms.rows(self._type_sel, stored_all, deliver_all)

    def _reading(self, array: StoredArray, frames: int, atoms: Atoms) -> _Reading:
        label, element = self.label, stored_element(array.dtype, array.name, array.known_as)
        if element.name in COMPLEX and self._dtype not in COMPLEX:
            raise DataError(
                f"{array.name} is complex, but {self.key!r} is delivered as {self._dtype}."
            )
        if is_hessian(label):
            _check_shape(array, frames, atoms, [(3 * atoms.count, 3 * atoms.count)])
            stage = Rows(element, self._dtype, 3, hessian=True)
            recipe = conversion(element, self._dtype) if atoms.order is None else (stage,)
            return _Reading(self._shape(atoms, 0), recipe, atoms.order, atoms.count)
        rows, index_map = 1, None
        if label.atomic:
            stored_all = array.size == frames * atoms.count * label.ndof
            rows, index_map = self._selection(array.name, atoms, stored_all)
            layouts = [(atoms.count, label.ndof)]
            if self._type_sel is not None:
                layouts.append((int(atoms.selected(self._type_sel).sum()), label.ndof))
            _check_shape(array, frames, atoms, layouts)
        else:
            _check_shape(array, frames, atoms, [(label.ndof,)])
        if self._summed:
            return _Reading((label.ndof,), (Sum(element, self._dtype),), index_map, rows)
        recipe = conversion(element, self._dtype)
        if index_map is not None or label.repeat > 1:
            recipe = (Rows(element, self._dtype, label.ndof * label.repeat, label.repeat),)
        return _Reading(self._shape(atoms, rows), recipe, index_map, 0)

    def default(self, frames: int, atoms: Atoms, zeros: bool = False) -> Run:
        """Frames that lack the file."""
        kind = self._kind(atoms), zeros
        if kind not in self._defaults:
            self._defaults[kind] = self._filled(atoms, 0 if zeros else self.label.default)
        return Run(frames, *self._defaults[kind][1:])

    def _filled(self, atoms: Atoms, default: Any) -> Run:
        label, dtype = self.label, self._dtype
        rows, _ = self._selection("A system", atoms, stored_all=True)
        values = torch.from_numpy(np.atleast_1d(default)).to(torch_dtype(dtype))
        if len(values) not in (1, 1 if is_hessian(label) else label.ndof):
            raise ValueError(
                f"The default of {label.name!r} has {len(values)} values, but ndof is {label.ndof}."
            )
        shape = self._shape(atoms, rows)
        row = np.repeat(to_numpy(values), label.repeat if len(values) > 1 else 1)
        if self._summed:
            each = np.broadcast_to(values.double().numpy(), (rows, label.ndof))
            shape, row, dtype = (label.ndof,), np.ascontiguousarray(each).sum(axis=0), "float64"
        return filled_run(0, shape, dtype, row)


def types_run(frame_set: FrameSet, atoms: Atoms, tally: int | None = None) -> Run:
    """Atom types, or with `tally` the number of atoms twice and then the count of that many
    types."""
    frames = frame_set.frames
    if atoms.mixed and frames:
        array, translation = frame_set.arrays[MIXED_TYPES], atoms.translation
        assert translation is not None
        _check_shape(array, frames, atoms, [(atoms.count, 1)])
        element = stored_element(array.dtype, array.name)
        if element.name in COMPLEX:
            raise DataError(f"{array.name} holds complex numbers, but atom types were expected.")
        index_map = np.concatenate([[len(translation)], translation], dtype=np.int32)
        shape = (atoms.count if tally is None else tally + 2,)
        recipe = (Types(element, tally is not None),)
        return reshaped_run(array, frames, shape, recipe, index_map, atoms.count)
    if tally is None:
        return constant_run(frames, atoms.delivered_types, "int32")
    counts = np.bincount(atoms.types, minlength=tally)
    return constant_run(frames, [atoms.count, atoms.count, *counts], "int32")


def _check_shape(array: StoredArray, frames: int, atoms: Atoms, layouts: Sequence[Shape]) -> None:
    """Refuse an array whose frames, flattened or not, have none of the possible `layouts`."""
    layout = next((own for own in layouts if array.size == frames * math.prod(own)), None)
    if layout is None:
        raise DataError(_mismatch(array, frames, atoms, layouts))
    if array.size and not _frames_come_first(array.shape, frames, layout):
        raise DataError(
            f"{array.name} has shape {array.shape}, but {(frames, math.prod(layout))} was "
            "expected. Was it saved with its axes swapped?"
        )


def _frames_come_first(shape: Shape, frames: int, layout: Shape) -> bool:
    """Whether an array of the right size can be read in C order."""

    def among(*shapes: Shape) -> bool:
        return axes in ([n for n in other if n != 1] for other in shapes)

    axes, width = [n for n in shape if n != 1], math.prod(layout)
    usual = (frames, width), (frames, *layout), (frames * layout[0], *layout[1:])
    if len(axes) < 2 or among(*usual):
        return True
    # np.vstack joins the frame axis with the next, as in (3 * frames, 3) for boxes.
    swapped = among((frames, *layout[::-1]), (*layout, frames), (width, frames))
    return axes[0] % frames == 0 and not swapped


def _mismatch(array: StoredArray, frames: int, atoms: Atoms, layouts: Sequence[Shape]) -> str:
    widths = [math.prod(layout) for layout in layouts]
    rows, coord = array.shape[0] if array.shape else 1, f"coord{array.name[-4:]}"
    width = array.size // rows if rows else widths[0]
    if rows != frames and width in widths:
        return (
            f"{array.name} has {rows:,} frames, but {coord} beside it has {frames:,}. Were they "
            "written at different times?"
        )
    if rows != frames and array.size % frames:
        return (
            f"{array.name} has shape {array.shape}, but {(frames, widths[0])} was expected: a row "
            f"for each frame of {coord}. Does the file belong to this set?"
        )
    found = f"{array.name} has {array.size // frames:,} values per frame, but"
    if len(layouts[0]) == 1:
        per_atom = array.size // frames == widths[0] * atoms.count
        cause = "It looks like a label per atom: set atomic=True." if per_atom else "Check ndof."
        return f"{found} {widths[0]:,} were expected. {cause}"
    expected = " or, for the selected types, ".join(f"{width:,}" for width in widths)
    cause = (
        "Check ndof, and that type.raw belongs to this system; for some types only, set type_sel."
    )
    if array.size // frames == layouts[0][1]:
        cause = "It looks like a label per frame: set atomic=False."
    return f"{found} type.raw lists {atoms.count:,} atoms ({expected} expected). {cause}"
