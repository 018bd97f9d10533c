"""A dataset of DeePMD systems."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from framefeed.base.dtypes import name_of
from framefeed.base.errors import one_of
from framefeed.datasets.constants import flag_column
from framefeed.datasets.contents import ATOM, Contents
from framefeed.datasets.dataset import Dataset
from framefeed.datasets.deepmd.atoms import atoms_of, choose_type_map
from framefeed.datasets.deepmd.items import Item, types_run
from framefeed.datasets.deepmd.labels import Label, Sets, is_hessian, label_for
from framefeed.datasets.deepmd.systems import MIXED_TYPES, Address, System, find_systems, key_of
from framefeed.datasets.runs import warn_if_slow
from framefeed.order.membership import Membership
from framefeed.plan.column import column_of
from framefeed.read import paths

TYPE_COUNTS = "real_natoms_vec"
_STRUCTURE = ("coord", "box", "atype", "pbc", MIXED_TYPES)
_COORD, _BOX = Label("coord", 3, atomic=True, must=True), Label("box", 9, must=True)


def open_deepmd(
    systems: Address | Sequence[Address],
    *,
    type_map: Sequence[str] | None = None,
    fields: Iterable[str | Label] | None = None,
    sort_atoms: bool = True,
    dtype: Any = torch.float64,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Open the DeePMD systems at or below a path, in sorted path order.

    A list of paths keeps its order, and each entry is expanded in that way.
    `fields` holds names and `Label`s; None takes every array found. A label given by name is
    optional and zero-filled. Keys and shapes are DeePMD's.
    """
    fields = [fields] if isinstance(fields, str | Label) else fields
    requests = None if fields is None else list(fields)
    for request in requests or ():
        if not isinstance(request, str | Label):
            raise TypeError(f"fields holds names and ff.Label objects, not {request!r}.")
    wanted = (lambda _: True) if requests is None else wanted_keys(requests).__contains__
    with paths.opening(storage_options):
        found = find_systems(systems, wanted)
    return dataset_of(found, type_map, requests, sort_atoms, dtype)


def wanted_keys(requests: Sequence[str | Label]) -> set[str]:
    names = (r if isinstance(r, str) else r.reduce or r.name for r in requests)
    return {*_STRUCTURE, *map(key_of, names)}


def dataset_of(
    systems: Sequence[System],
    type_map: Sequence[str] | None,
    requests: Sequence[str | Label] | None,
    sort_atoms: bool,
    dtype: Any,
) -> Dataset:
    precision, names = precision_of(dtype), choose_type_map(type_map, systems)
    atoms = atoms_of(systems, names, sort_atoms)
    sets = [(s, own) for system, own in zip(systems, atoms, strict=True) for s in system.sets]
    lengths = [frame_set.frames for frame_set, _ in sets]
    if requests is None:
        requests = sorted({key for s, _ in sets for key in s.arrays} - {TYPE_COUNTS})
        requests += [TYPE_COUNTS] * any(system.mixed for system in systems)
    labels = _labels(requests, sets)
    # A Label for coord or box can only choose its precision.
    chosen = {r.name: _dtype_of(r.name, r, precision) for r in requests if isinstance(r, Label)}

    coord = Item("coord", _COORD, chosen.get("coord", precision))
    periodic = [system.periodic for system in systems for _ in system.sets]
    columns = {
        "coord": column_of((coord.run(*pair) for pair in sets), axis=ATOM),
        "atype": column_of((types_run(*pair) for pair in sets), axis=ATOM, fill=-1),
        "pbc": flag_column(periodic, lengths),
    }
    warn_if_slow([columns["coord"]])
    if any(periodic):
        box = Item("box", _BOX, chosen.get("box", precision))
        boxes = (
            box.run(s, own) if has else box.default(s.frames, own)
            for (s, own), has in zip(sets, periodic, strict=True)
        )
        columns["box"] = column_of(boxes, axis=None)
    for key, label in labels.items():
        source, read = (key, label) if label.reduce is None else _summed(label, labels, sets)
        work = chosen.get(source) or _dtype_of(source, read, precision)
        item = Item(source, read, work, summed=label.reduce is not None)
        columns[key] = column_of((item.run(*pair) for pair in sets), axis=_axis_of(label))
        found = [source in frame_set.arrays for frame_set, _ in sets]
        columns[f"find_{key}"] = flag_column(found, lengths, "float32")
    if TYPE_COUNTS in requests:
        count = len(names) if names else max(int(own.types.max()) for own in set(atoms)) + 1
        columns[TYPE_COUNTS] = column_of((types_run(*pair, count) for pair in sets), axis=None)
    membership = Membership.from_lengths([system.frames for system in systems])
    return Dataset(Contents(columns, tuple(system.name for system in systems), membership, names))


def precision_of(dtype: Any) -> str:
    """The argument `dtype`, which atomistic floats are delivered as."""
    return one_of("dtype", name_of(dtype), ("float64", "float32", "float16", "bfloat16"))


def _labels(requests: Sequence[str | Label], sets: Sets) -> dict[str, Label]:
    labels: dict[str, Label] = {}
    for request in requests:
        key = key_of(request if isinstance(request, str) else request.name)
        if key not in (*_STRUCTURE, TYPE_COUNTS):
            label = label_for(request, sets) if isinstance(request, str) else request
            if labels.setdefault(key, label) != label:
                raise ValueError(f"fields asks for {key!r} twice, in different ways.")
    return labels


def _dtype_of(key: str, label: Label, precision: str) -> str:
    if label.dtype is not None:
        return name_of(label.dtype)
    return "float64" if label.high_prec or key == "energy" else precision


def _axis_of(label: Label) -> str | None:
    """A label that holds only selected atoms has a first axis, and so a mask, of its own."""
    if not label.atomic or label.reduce or is_hessian(label):
        return None
    return ATOM if label.type_sel is None or label.output_natoms_for_type_sel else ""


def _summed(label: Label, labels: Mapping[str, Label], sets: Sets) -> tuple[str, Label]:
    """The key and the label that `label` is the sum of."""
    key = key_of(label.reduce or "")
    summed = _COORD if key == "coord" else labels.get(key) or label_for(key, sets)
    plain = summed.repeat == 1 and summed.reduce is None and not is_hessian(summed)
    if not summed.atomic or not plain or summed.ndof != label.ndof:
        raise ValueError(
            f"{label.name!r} (ndof {label.ndof}) cannot be the sum of {summed.name!r} (ndof "
            f"{summed.ndof}), which must be per atom, not repeated, and have the same ndof."
        )
    return key, summed
