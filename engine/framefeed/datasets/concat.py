"""`ff.concat`: datasets end to end."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch.utils.data import Subset

from framefeed.base.errors import DataError
from framefeed.datasets.atoms.absent import with_every_label
from framefeed.datasets.atoms.schema import ATOMS, find_schema
from framefeed.datasets.atoms.units import common_units
from framefeed.datasets.contents import ATOM, Contents, Numbering
from framefeed.datasets.counting_axes import CountingAxes
from framefeed.datasets.dataset import Dataset, contents
from framefeed.datasets.fields import common_type
from framefeed.datasets.file_order import FileOrder
from framefeed.datasets.pairing import first_mismatch
from framefeed.datasets.patches.files import FilePatches
from framefeed.datasets.texts import TextValues
from framefeed.ops import Cast
from framefeed.order.run_labels import RunLabels
from framefeed.plan.column import NO_AXIS, OWN_AXIS, Axis, Column, join_fields
from framefeed.plan.spec import FRAME_INDEX


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """Join datasets with the same fields, end to end.

    Each keeps its ops and becomes one part. Types are promoted as in NumPy.

    Atomistic datasets may differ in their labels: what one lacks is zero there, and so is its
    `find_<label>` or `<label>_mask`. See docs/atoms.md#labels-that-some-frames-lack.

    Args:
        datasets: At least one dataset.

    Returns:
        A `Dataset` with a part for each of `datasets`.

    Raises:
        DataError: They differ in their fields, in a field's number of axes, in their type maps, or
            in units that are known; see docs/atoms.md#units.

    Example:
        >>> both = ff.concat([ff.synthetic(3, {"x": (2,)}), ff.open_frames({"x": np.ones((5, 2))})])
        >>> [(part.start, part.stop) for part in both.parts], both.fields["x"].dtype
        ([(0, 3), (3, 8)], torch.float64)
    """
    if isinstance(datasets, Dataset | Subset):
        raise TypeError("concat takes a list of datasets.")
    members = [contents(dataset) for dataset in datasets]
    if not members:
        raise ValueError("concat needs at least one dataset.")
    type_map = _common_type_map(members)
    units = common_units(
        [(_label(members, n), member.field_units) for n, member in enumerate(members) if member]
    )
    members = with_every_label(members)
    fields = dict.fromkeys(name for member in members for name in member.columns)
    pieces = {name: _matching_columns(members, name) for name in fields}
    numbers, texts, patches, total = _renumber(members)
    has_subsets = any(member.numbering is not None for member in members)
    if has_subsets:
        pieces[FRAME_INDEX] = numbers  # Joined along with the fields, it can share their index.
    columns = join_fields(pieces)
    numbering = Numbering(columns.pop(FRAME_INDEX), total) if has_subsets else None
    # A member with no frames has no say in the fields, and so none in what their keys mean.
    deciding = [member for member in members if len(member)] or members
    schema = next((member.schema for member in deciding if member.schema is not None), None)
    names = None
    if all(member.names is not None for member in members):
        names = tuple(name for member in members for name in member.names or ())
    return Dataset(
        Contents(
            columns,
            tuple(member.description for member in members),
            RunLabels.from_lengths([len(member) for member in members]),
            type_map=type_map,
            names=names,
            numbering=numbering,
            scan_shape=members[0].scan_shape if len(members) == 1 else None,
            texts=tuple(texts),
            patches=tuple(patches),
            field_units=units,
            schema=schema,
            file_order=FileOrder.end_to_end([member.file_order for member in members]),
            counting_axes=CountingAxes.end_to_end(
                (member.counting_axes, len(member)) for member in members
            ),
            matches={
                name: tuple(match for member in members for match in member.matches[name])
                for name in fields
                if all(member.matches.get(name) for member in members)
            },
        )
    )


def _common_type_map(members: Sequence[Contents]) -> tuple[str, ...] | None:
    """Return the type map of the members that have one, which must agree."""
    type_maps = {
        member.type_map: number for number, member in enumerate(members) if member.type_map
    }
    if len(type_maps) > 1:
        (first, i), (second, j) = list(type_maps.items())[:2]
        raise DataError(
            f"{_label(members, i)} has the type map {list(first)}, but {_label(members, j)} has "
            f"{list(second)}. Open both with the same type_map."
        )
    return next(iter(type_maps), None)


def _label(members: Sequence[Contents], number: int) -> str:
    """Return what a message calls one of the members."""
    return f"dataset {number} ({members[number].description})"


def _renumber(
    members: Sequence[Contents],
) -> tuple[list[Column], list[TextValues], list[FilePatches], int]:
    """Number the frames as if the members had been joined before any subset was taken of them.

    Returns each member's column of such numbers, the texts and the patches, which are found by
    them, and the total.
    """
    columns, texts, patches = [], [], []
    before = 0
    for member in members:
        column, total = member.numbering or Numbering.identity(len(member))
        runs = column.runs.copy()
        runs["offset"] += before
        columns.append(replace(column, runs=runs))
        texts += [text._replace(first=before + text.first) for text in member.texts]
        patches += [file._replace(first=before + file.first) for file in member.patches]
        before += total
    return columns, texts, patches, before


def _matching_columns(members: Sequence[Contents], field: str) -> list[Column]:
    """Return each member's column for a field, all with one type, axis and fill."""
    with_field = [number for number, member in enumerate(members) if field in member.columns]
    # A member with no frames has no say in the type or the shape.
    with_field = [number for number in with_field if len(members[number])] or with_field[:1]
    model = members[with_field[0]].columns[field]
    first = _label(members, with_field[0])
    deciding = [members[number] for number in with_field]
    _require_flags_in_all_or_none(members, with_field, field)
    dtypes = (member.columns[field].dtype for member in deciding)
    dtype = common_type(dtypes, f"The parts of field {field!r}")
    columns = []
    for number, member in enumerate(members):
        if not len(member) and number not in with_field:
            continue
        column = member.columns.get(field)
        if column is None:
            raise DataError(
                f"{first} has the field {field!r}, but {_label(members, number)} has only "
                f"{', '.join(member.columns)}. Open both with the same fields."
            )
        if len(column.shape) != len(model.shape):
            raise DataError(
                f"Field {field!r} has frames of shape {model.shape} in {first}, but "
                f"{column.shape} in {_label(members, number)}."
            )
        columns.append(column if column.dtype == dtype else column.with_op(Cast(dtype), field))
    axis = _common_axis(deciding, field)
    fill = min(member.columns[field].fill for member in deciding)  # DeePMD's types pad with -1.
    return [replace(column, axis=axis, fill=fill) for column in columns]


def _require_flags_in_all_or_none(
    members: Sequence[Contents], with_field: Sequence[int], field: str
) -> None:
    """Refuse a field of `open_atoms` that has flags in one member and numbers in another.

    A file in which a key never has a value gives true for it, which must not become 1.
    """
    by_is_flag = {
        members[number].columns[field].dtype == "bool": number
        for number in with_field
        if members[number].schema is ATOMS and members[number].columns[field].shape == ()
    }
    if len(by_is_flag) > 1:
        raise DataError(
            f"{_label(members, by_is_flag[False])} has numbers for {field!r}, but "
            f"{_label(members, by_is_flag[True])} has flags, which may be keys with no value. Open "
            "the files in one call of ff.open_atoms. If the flags mean 1 and 0, convert them "
            f"first: dataset.transform({field!r}, ff.Cast('int64'))."
        )


def _common_axis(members: Sequence[Contents], field: str) -> Axis:
    """Return the axis of a joined field, which is the same in any order of the members.

    A member that knows more of the field decides, if the others fit: what is per atom in some stays
    so if it has a row for each atom in all, and a value of whole frames if all have one shape.
    """
    columns = [member.columns[field] for member in members]
    axes = {column.axis for column in columns}
    if len(axes) == 1:
        return axes.pop()
    if ATOM in axes:
        others = (member for member in members if member.columns[field].axis != ATOM)
        return ATOM if all(_has_row_for_each_atom(other, field) for other in others) else OWN_AXIS
    shapes = {shape for column in columns for shape in column.shapes}
    return NO_AXIS if NO_AXIS in axes and len(shapes) == 1 else OWN_AXIS


def _has_row_for_each_atom(member: Contents, field: str) -> bool:
    """Return whether a field is as long as the positions, in every frame of a member."""
    schema = find_schema(member.columns)
    atoms = member.sized_field() if schema is None else schema.positions
    assert atoms is not None  # The field itself has an axis.
    return first_mismatch(member.columns[field], member.columns[atoms]) is None
