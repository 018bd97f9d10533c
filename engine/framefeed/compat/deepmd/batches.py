"""Frames of DeePMD systems, as the batches that its trainer expects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from deepmd.env import GLOBAL_ENER_FLOAT_PRECISION, GLOBAL_NP_FLOAT_PRECISION

from framefeed import DataError, Feed, Label
from framefeed.compat.deepmd.passes import Span
from framefeed.loading.internal import (
    Ints,
    columns_of,
    dataset_of,
    from_columns,
    key_of,
    systems_at,
)

_COPIES = "numb_copy"
_TYPE_COUNTS = "real_natoms_vec"
_DISTANCE = "min_pair_dist"
_OPTIONS = ("atomic", "must", "type_sel", "output_natoms_for_type_sel", "repeat", "default")
_COPIES_AT_ONCE = 1 << 16


class Batches:
    """One Feed over all systems. It starts no thread, so the trainer may fork."""

    def __init__(
        self, addresses: Sequence[str], type_map: Sequence[str] | None, items: Sequence[Any]
    ) -> None:
        labels = [_label(item) for item in items if item["key"] != _DISTANCE]
        self._least_distance = next((i["default"] for i in items if i["key"] == _DISTANCE), None)
        requests: list[str | Label] = [*labels, _COPIES]
        systems = systems_at(addresses, requests)
        requests += [_TYPE_COUNTS] * any(system.mixed for system in systems)
        dataset = dataset_of(systems, type_map, requests, True, GLOBAL_NP_FLOAT_PRECISION)
        self._feed = Feed(dataset, device="cpu", threads=1)
        self._starts = [part.start for part in dataset.parts]
        self._systems = systems
        self._type_count = len(dataset.type_map or ())
        self.atoms = [len(system.types) for system in systems]
        self.periodic = [system.periodic for system in systems]
        self.groups: list[list[Group]] = []
        """Of each system."""
        keys = [key_of(label.name) for label in labels]
        only_copies = from_columns({_COPIES: columns_of(dataset)[_COPIES]}, dataset)
        with Feed(only_copies, device="cpu") as copies:
            for number, (system, start) in enumerate(zip(systems, self._starts, strict=True)):
                spans: dict[tuple[bool, ...], list[Span]] = {}
                for frame_set in system.sets:
                    span = _span(frame_set, start, copies)
                    if span.draws:
                        present = tuple(key in frame_set.arrays for key in keys)
                        spans.setdefault(present, []).append(span)
                    start = span.stop
                self.groups.append([Group(self, number, alike) for alike in spans.values()])

    def load(self, system: int, frames: Ints) -> dict[str, Any]:
        """Frames of one group, by their numbers in the whole dataset."""
        (loaded,) = self._feed.load_batches([frames])
        own, periodic = self._systems[system], self.periodic[system]
        del loaded["pbc"], loaded["frame_index"]
        if not own.mixed:
            loaded.pop(_TYPE_COUNTS, None)
        batch: dict[str, Any] = {
            key: tensor.numpy()[0] if key.startswith("find_") else tensor
            for key, tensor in loaded.items()
        }
        types = own.types if own.mixed else loaded["atype"].numpy()[0]
        natoms = [len(types), len(types), *np.bincount(types, minlength=self._type_count)]
        batch |= {
            "box": batch["box"] if periodic else None,
            "find_box": np.float32(periodic),
            "find_coord": np.float32(1),
            "natoms": torch.from_numpy(np.tile(np.array(natoms, np.int32), (len(frames), 1))),
            "fid": (frames - self._starts[system]).tolist(),
        }
        if self._least_distance is not None:
            batch[_DISTANCE] = _distances(batch, float(self._least_distance))
            batch[f"find_{_DISTANCE}"] = np.float32(1)
        return batch


@dataclass(frozen=True)
class Group:
    """The sets of a system that have the same labels."""

    batches: Batches
    system: int
    spans: list[Span]

    def load(self, frames: Ints) -> dict[str, Any]:
        return self.batches.load(self.system, frames)

    # Full validation asks for the three members below.

    @property
    def data_system(self) -> "Group":
        return self

    @property
    def pbc(self) -> bool:
        return self.batches.periodic[self.system]

    def get_test(self) -> dict[str, Any]:
        """All the frames, each item as one flat row."""
        batch = self.load(np.concatenate([span.frames() for span in self.spans]))
        batch["type"] = batch.pop("atype")
        return {
            key: value.flatten(1).numpy() if isinstance(value, torch.Tensor) else value
            for key, value in batch.items()
        }


def _label(item: Any) -> Label:
    precision = GLOBAL_ENER_FLOAT_PRECISION if item["high_prec"] else GLOBAL_NP_FLOAT_PRECISION
    return Label(
        item["key"],
        item["ndof"],
        dtype=np.dtype(precision if item["dtype"] is None else item["dtype"]),
        special_shape=getattr(item, "special_shape", None),
        **{option: item[option] for option in _OPTIONS},
    )


def _span(frame_set: Any, start: int, feed: Feed) -> Span:
    stop = start + frame_set.frames
    if _COPIES not in frame_set.arrays or start == stop:
        return Span(start, stop)
    pieces = (
        range(at, min(at + _COPIES_AT_ONCE, stop)) for at in range(start, stop, _COPIES_AT_ONCE)
    )
    copies = np.concatenate([feed.load_batches([p])[0][_COPIES].numpy()[:, 0] for p in pieces])
    if copies.min() < 0:
        raise DataError(
            f"{frame_set.arrays[_COPIES].name} has {copies.min()} for frame {copies.argmin()}, but "
            "a number of copies is 0 or more."
        )
    return Span(start, stop, copies)


def _distances(batch: dict[str, Any], enough: float) -> torch.Tensor:
    """The smallest distance between two atoms in each frame, by DeePMD's own search."""
    from deepmd.dpmodel.utils.dist_check import compute_min_pair_dist_single

    coords, types = batch["coord"].numpy(), batch["atype"].numpy()
    boxes = [None] * len(coords) if batch["box"] is None else batch["box"].numpy()
    distances = [
        [compute_min_pair_dist_single(*frame, stop_below=enough)]
        for frame in zip(coords, boxes, types, strict=True)
    ]
    return torch.tensor(distances, dtype=batch["coord"].dtype)
