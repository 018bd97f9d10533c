"""Labels that some atomistic datasets in a `concat` lack: zeros, with a flag that says so."""

from collections.abc import Sequence
from dataclasses import replace

from framefeed.datasets.constants import filled_beside
from framefeed.datasets.contents import ATOM, Contents
from framefeed.plan.column import Column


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
            added[name] = filled_beside(own[key], model.axis, shape, model.dtype, value)
        if key == "positions" and not is_mask and f"{name}_mask" not in models:
            added[f"{name}_mask"] = filled_beside(own[key], None, (), "bool", name in own)
    return added


def _is_flagged(name: str, models: dict[str, Column]) -> bool:
    """Whether DeePMD data tells zeros in this field from data. A Hessian's shape is not clear."""
    return name != "hessian" and (
        name == "box" or name.startswith("find_") or f"find_{name}" in models
    )
