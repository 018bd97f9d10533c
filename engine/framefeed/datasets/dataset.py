"""The Dataset type."""

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset

from framefeed.base.dtypes import Array, Ints, torch_dtype
from framefeed.base.errors import DataError, did_you_mean
from framefeed.base.indices import as_array, frame_numbers, selection
from framefeed.base.threads import ALONE
from framefeed.datasets.contents import Contents, Numbering, is_atomistic
from framefeed.datasets.fields import open_fields
from framefeed.datasets.names import Names
from framefeed.datasets.splitting import split_frames
from framefeed.datasets.texts import strings_at
from framefeed.devices.cpu.executor import CpuExecutor
from framefeed.ops import Op
from framefeed.order.request import Request
from framefeed.plan.chunk import Plan
from framefeed.plan.column import Column
from framefeed.plan.spec import BatchSpec
from framefeed.read import paths


class Field(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int | None, ...]
    """Of one frame; None for an axis that varies."""


class Part(NamedTuple):
    """A system, file or member of a `concat`. Its frames lie in `range(start, stop)`."""

    name: str
    start: int
    stop: int


class Dataset:
    """Where each frame's bytes are, and what to do with them. Immutable and picklable.

    Made by the `open` functions; not for subclassing.
    """

    def __init__(self, contents: Contents) -> None:
        if not isinstance(contents, Contents):
            raise TypeError("Datasets are made by ff.open, ff.open_frames and the like.")
        self._contents = contents
        self._reader: tuple[int, BatchSpec, CpuExecutor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._contents,)

    def __len__(self) -> int:
        return len(self._contents)

    def __repr__(self) -> str:
        parts = self._contents.part_names
        where = parts[0] if len(parts) == 1 else f"{len(parts):,} parts"
        lines = [f"Dataset of {len(self):,} frames from {where}"]
        for name, column in self._contents.columns.items():
            axes = ", ".join("*" if axis is None else str(axis) for axis in column.shape)
            after = f", after {', '.join(column.ops)}" if column.ops else ""
            lines.append(f"  {name}: {column.dtype} ({axes}){after}")
        return "\n".join(lines)

    @property
    def fields(self) -> dict[str, Field]:
        """Each field's dtype and frame shape, after its ops."""
        return {n: Field(torch_dtype(c.dtype), c.shape) for n, c in self._contents.columns.items()}

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """The systems, files or members. In a subset that interleaves them, their ranges
        overlap."""
        names, (starts, ids) = self._contents.part_names, self._contents.membership
        first, last = np.full(len(names), len(self)), np.zeros(len(names), np.int64)
        np.minimum.at(first, ids, starts[:-1])
        np.maximum.at(last, ids, starts[1:])
        last = np.where(last > 0, last, np.maximum.accumulate(last))
        return tuple(map(Part, names, np.minimum(first, last).tolist(), last.tolist()))

    @property
    def scan_shape(self) -> tuple[int, ...] | None:
        """The axes that count the frames, in C order, from the array or what its files record.

        It is `(len(self),)` if these are silent or do not fit, and None after a `subset`.
        """
        if self._contents.numbering is not None:
            return None
        return self._contents.scan_shape or (len(self),)

    @property
    def type_map(self) -> list[str] | None:
        """The name of each atom type, for DeePMD data that has names."""
        return None if self._contents.type_map is None else list(self._contents.type_map)

    @property
    def names(self) -> list[str] | None:
        """The name of each sample, for folders."""
        return None if self._contents.names is None else self._names.lend()

    @cached_property
    def _names(self) -> Names:
        return Names(self._contents.names or ())

    def metadata(self, key: str) -> Array:
        """A text value, such as `config_type`, for every frame: an array of str, empty where a
        frame has none."""
        if texts := [text for text in self._contents.texts if text.key == key]:
            return strings_at(texts, self.source_index(slice(None)))
        keys = self._contents.text_keys
        advice = did_you_mean(key, keys) if keys else "It has no text values at all."
        if key in self._contents.columns:
            advice = "That is a field, which batches hold."
        raise ValueError(f"The dataset has no text value {key!r}. {advice}")

    def sizes(self, indices: Any) -> Ints:
        """The atoms in each of these frames, or else the length of the first field that varies."""
        return self._per_frame(
            indices, partial(self._contents.sizes, field=self._contents.sized_field())
        )

    def source_index(self, indices: Any) -> Ints:
        """The number that each of these frames had before any `subset`."""
        numbering = self._contents.numbering or Numbering.of(len(self))
        return self._per_frame(indices, numbering.column.offsets)

    def _per_frame(self, indices: Any, lookup: Callable[[Ints], Ints]) -> Ints:
        if isinstance(indices, slice) or (indices := as_array(indices)).dtype == np.bool_:
            return lookup(selection(indices, len(self)))
        found = lookup(frame_numbers(indices.reshape(-1), len(self)))
        result: Ints = found.reshape(indices.shape)[()]  # A lone index gives a number.
        return result

    def transform(self, field: str, *ops: Op) -> "Dataset":
        """A dataset with `ops` applied to `field`, in the order given."""
        column = self._contents.column(field)
        for op in ops:
            if not isinstance(op, Op):
                raise TypeError(
                    f"transform takes ops such as ff.Cast(...) and ff.Pad(...), not {op!r}."
                )
            column = replace(column.transformed(op, field), ops=(*column.ops, repr(op)))
        return Dataset(replace(self._contents, source={**self._contents.columns, field: column}))

    def subset(self, indices: Any) -> "Dataset":
        """These frames in this order: indices, a slice or a boolean mask."""
        every = range(len(self))
        span = every[indices] if isinstance(indices, slice) else indices
        if isinstance(span, range) and len(span) > 1 and span[0] in every and span[-1] in every:
            return Dataset(self._contents.subset(span))
        return Dataset(self._contents.subset(selection(indices, len(self))))

    def split(self, sizes: Sequence[float], *, seed: int = 0) -> list["Dataset"]:
        """Disjoint random subsets that cover the dataset. `sizes` are counts or fractions.

        Within each, frames keep their order. The choice depends only on the length and arguments.
        """
        sides = split_frames(len(self), sizes, seed)
        return [Dataset(self._contents.subset(frames)) for frames in sides]

    def with_fields(
        self, sources: Mapping[str, Any], *, storage_options: Mapping[str, Any] | None = None
    ) -> "Dataset":
        """A dataset with more fields. Each source is as for `open_frames`, or a one-field
        dataset."""
        if not isinstance(sources, Mapping):
            raise TypeError(
                f"with_fields takes a dict of field name to source, not {type(sources).__name__}."
            )
        columns = dict(self._contents.columns)
        for name, source in sources.items():
            if name in columns:
                raise ValueError(f"The dataset already has a field called {name!r}.")
            if isinstance(source, Dataset | Subset):
                given = contents(source)
            else:
                with paths.opening(storage_options):
                    given = open_fields({name: source}, frames=len(self))[name]
            if len(given.columns) != 1:
                raise ValueError(f"The dataset given for {name!r} must have exactly one field.")
            (column,) = given.columns.values()
            if len(column) != len(self):
                raise DataError(
                    f"Field {name!r} ({given.label}) has {len(column):,} frames, but the dataset "
                    f"has {len(self):,}. To label a subset, attach the field first."
                )
            columns[name] = _beside_atoms(column) if is_atomistic(columns) else column
        return Dataset(replace(self._contents, source=columns))

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        """One frame, as CPU tensors."""
        try:
            index = operator.index(index)
        except TypeError:
            raise TypeError(
                f"A dataset takes one whole number as index, not {index!r:.80}. For several frames "
                "use subset, or ff.Feed(dataset).load_batches."
            ) from None
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, torch.Tensor]]:
        """Several frames in one read. torch's DataLoader calls this."""
        frames = frame_numbers(indices, len(self))
        if not len(frames):
            return []
        if self._reader is None or self._reader[0] != os.getpid():
            spec = BatchSpec(self._contents.columns)
            # The pread route keeps no file open or mapped, and these pools keep no memory.
            self._reader = os.getpid(), spec, CpuExecutor(spec, "native", "pread", keep=0)
        _, spec, executor = self._reader
        try:
            chunk = executor.load(Plan(spec, Request(frames, np.arange(len(frames) + 1))), ALONE)
        except (IndexError, StopIteration) as error:  # A loop would take these for the end.
            raise DataError(
                f"Reading frame {frames[0]}{' and others' * (len(frames) > 1)} from "
                f"{self.parts[self._contents.membership.of(frames[0])].name} raised {error!r}."
            ) from error
        return [
            {name: tensor.squeeze_(0) for name, tensor in batch.items()} for batch in chunk.batches
        ]


def _beside_atoms(column: Column) -> Column:
    """An attached field is a value of the whole frame, unless it has lengths of its own."""
    only_length_varies = column.shape[:1] == (None,) and None not in column.shape[1:]
    return replace(column, axis="" if column.ragged or only_length_varies else None)


def contents(dataset: Dataset | Subset[Any]) -> Contents:
    return as_dataset(dataset)._contents


def as_dataset(dataset: Any) -> Dataset:
    """The dataset itself, or the frames that torch's `Subset` of one picks."""
    # A subclass with its own `__getitem__` may change the frames, which a subset would not.
    if isinstance(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__:
        inner, indices = as_dataset(dataset.dataset), dataset.indices
        is_span = isinstance(indices, range)
        return inner.subset(indices if is_span else frame_numbers(indices, len(inner)))
    if not isinstance(dataset, Dataset):
        raise TypeError(
            f"Expected a framefeed Dataset, not {type(dataset).__name__}. Open files or arrays "
            "with ff.open_frames, and wrap other readers in ff.from_reader."
        )
    return dataset
