"""Labels that some atomistic datasets in a `concat` lack: zeros, with a flag that says so."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from framefeed.base.dtypes import Element, Shape, carrier
from framefeed.datasets.contents import ATOM, Contents
from framefeed.ops.stages import Rows
from framefeed.plan.column import Column, Run, column_of


def with_every_label(members: Sequence[Contents]) -> list[Contents]:
    """The members, each with the labels of the others whose shape in it is clear."""
    filled = [member for member in members if len(member)]
    models = {name: column for member in members for name, column in member.columns.items()}
    for member in reversed(filled):  # The first with frames decides.
        models |= member.columns
    lacked = [name for name in models if any(name not in member.columns for member in filled)]
    return [
        replace(member, source={**member.columns, **_additions(member, lacked, models)})
        if len(member)
        else member
        for member in members
    ]


def _additions(member: Contents, lacked: list[str], models: dict[str, Column]) -> dict[str, Column]:
    own, added = member.columns, {}
    key = next((key for key in ("coord", "positions") if key in own and own[key].axis == ATOM), "")
    for name in lacked if key else ():
        model = models[name]
        tail = model.shape[1:] if model.axis == ATOM else model.shape
        if model.axis == "" or None in tail or (key == "coord" and not _is_flagged(name, models)):
            continue
        is_mask = name.endswith("_mask") and name.removesuffix("_mask") in models
        if name not in own:
            value = is_mask and name.removesuffix("_mask") in own
            shape = tuple(side or 0 for side in tail)
            added[name] = constant_beside(own[key], model.axis, shape, model.dtype, value)
        if key == "positions" and not is_mask and f"{name}_mask" not in models:
            added[f"{name}_mask"] = constant_beside(own[key], None, (), "bool", name in own)
    return added


def _is_flagged(name: str, models: dict[str, Column]) -> bool:
    """Whether DeePMD data tells zeros in this field from data. A Hessian's shape is not clear."""
    return name != "hessian" and (
        name == "box" or name.startswith("find_") or f"find_{name}" in models
    )


def constant_run(frames: int, shape: Shape, dtype: str, value: bool = False) -> Run:
    """One value throughout."""
    recipe = (Rows(Element(dtype), dtype, 1, broadcast=True),)
    return Run(frames, np.full(1, value, carrier(dtype)), shape, recipe)


def constant_beside(
    atoms: Column, axis: str | None, shape: Shape, dtype: str, value: bool = False
) -> Column:
    """One value throughout, with this shape for each frame of `atoms` or for each of its rows."""
    counts = replace(atoms, index=None).rows(atoms.starts[:-1]).tolist()
    runs = (
        constant_run(frames, (count, *shape) if axis == ATOM else shape, dtype, value)
        for frames, count in zip(np.diff(atoms.starts).tolist(), counts, strict=True)
    )
    return column_of(runs, index=atoms.index, axis=axis)
