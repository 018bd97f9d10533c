"""Labels that some atomistic datasets in a `concat` lack: zeros, with a flag that says so."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from framefeed.base.dtypes import Shape
from framefeed.datasets.constants import filled_beside
from framefeed.datasets.contents import ATOM, Contents
from framefeed.plan.column import Column

_Columns = Mapping[str, Column]


def with_every_label(members: Sequence[Contents]) -> list[Contents]:
    """The members, each with the labels of the others whose shape in it is clear."""
    filled = [member for member in members if len(member)]
    models = {name: column for member in members for name, column in member.columns.items()}
    for member in reversed(filled):  # The first with frames decides.
        models |= member.columns
    lacked = [name for name in models if any(name not in member.columns for member in filled)]
    return [
        replace(member, source={**member.columns, **_additions(member.columns, lacked, models)})
        for member in members
    ]


def _additions(own: _Columns, lacked: list[str], models: _Columns) -> dict[str, Column]:
    key = next((key for key in ("coord", "positions") if key in own and own[key].axis == ATOM), "")
    if not key or not len(atoms := own[key]):
        return {}
    is_deepmd, added = key == "coord", {}
    for name in lacked:
        model = models[name]
        tail = model.shape[1:] if model.axis == ATOM else model.shape
        if model.axis == "" or None in tail or (is_deepmd and not _is_flagged(name, models)):
            continue
        label = name.removesuffix("_mask")
        is_mask = label != name and label in models
        if name not in own:
            shape, value = cast(Shape, tail), is_mask and label in own
            added[name] = filled_beside(atoms, model.axis, shape, model.dtype, value)
        if not is_deepmd and not is_mask and f"{name}_mask" not in models:
            added[f"{name}_mask"] = filled_beside(atoms, None, (), "bool", name in own)
    return added


def _is_flagged(name: str, models: _Columns) -> bool:
    """Whether DeePMD data tells zeros in this field from data. A Hessian's shape is not clear."""
    return name != "hessian" and (
        name == "box" or name.startswith("find_") or f"find_{name}" in models
    )
