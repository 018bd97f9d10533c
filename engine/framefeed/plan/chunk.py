"""The plan of one chunk: which extents to read, and which tensors to make of them."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints, Shape, carrier
from framefeed.base.errors import DataError
from framefeed.jit.records import EXTENT, JOB, PACK, PAD, Records
from framefeed.order.request import Request
from framefeed.plan import loops
from framefeed.plan.spec import BatchSpec
from framefeed.read.stores import File


class Output(NamedTuple):
    """One key of the chunk's batches."""

    dtype: str
    shapes: list[Shape]
    """Of each batch's tensor."""
    before: Ints
    """The elements before each batch, then the total."""
    values: Array | None = None
    """The content, if planning made it and no kernel has to."""


class Plan:
    """Plain arrays that describe one chunk. They say nothing of the device or the read route."""

    def __init__(self, spec: BatchSpec, request: Request) -> None:
        self.spec, self.request = spec, request
        tables, (frames, bounds) = spec.tables, request
        fields = len(tables.fields)
        stored = [frames if index is None else index[frames] for index in spec.lookups]
        self._runs = np.empty((fields, len(frames)), np.int64)
        self.extents: Records = np.empty(self._runs.size, EXTENT)
        """Of each frame of the first field, then of the second, and so on."""
        rows = np.array(stored, np.int64)
        loops.locate(tables.fields, tables.starts, tables.runs, rows, self._runs, self.extents)

        self.before = np.zeros((fields, len(bounds)), np.int64)
        """For each field, the elements before each batch, then the total."""
        self._lengths = np.empty((fields, len(bounds) - 1), np.int64)
        self._models = np.empty(self._lengths.shape, np.int64)
        self.first_job = np.zeros(len(spec.stages) + 1, np.int64)
        """Of each stage, then the total."""
        described = tables.fields, tables.runs, tables.shapes, tables.first_stage, tables.stages
        self._tables = *described, self._runs, bounds, self.before
        self.scratch_bytes, field, model, other = loops.measure(
            *self._tables, self._lengths, self._models, self.first_job
        )
        """Memory that holds frames between two stages."""
        if field >= 0:
            raise self._mismatch(field, model, other)
        self.output_bytes = int(self.before[:, -1] @ spec.itemsizes)

    def jobs(self, targets: Ints, constants: int, scratch: int) -> tuple[Records, Ints]:
        """The kernels' jobs, and the one that reads each extent, whose `source` is left to fill in.

        Takes the device's addresses of each field's batches, the constants and scratch memory.
        """
        jobs, readers = (
            np.empty(self.first_job.item(-1), JOB),
            np.empty(len(self.extents), np.int64),
        )
        next_job = self.first_job.copy()
        loops.write_jobs(*self._tables, next_job, targets, constants, scratch, jobs, readers)
        return jobs, readers

    def outputs(self) -> list[Output]:
        """One for each of `spec.names`."""
        spec, (frames, bounds) = self.spec, self.request
        sizes = [stop - start for start, stop in pairwise(bounds.tolist())]
        even = sizes.count(sizes[0]) == len(sizes)
        outputs = []
        for field, (name, column) in enumerate(spec.columns.items()):
            mode, only = spec.modes[name], column.shapes[0]
            if even and len(column.shapes) == 1 and only is not None and mode != PACK:
                shapes = [(sizes[0], *only)] * len(sizes)
            else:
                shapes = self._shapes(field, name, sizes)
            outputs.append(Output(column.dtype, shapes, self.before[field]))
        outputs += [self._companion(key, names, sizes) for key, names in spec.companions.items()]
        return [*outputs, Output("int64", [(size,) for size in sizes], bounds, frames)]

    def _shapes(self, field: int, name: str, sizes: list[int]) -> list[Shape]:
        spec = self.spec
        mode, column = spec.modes[name], spec.columns[name]
        if mode == PACK and None not in (tail := column.shape[1:]):
            return [(length, *tail) for length in self._lengths[field].tolist()]  # type: ignore[arg-type]
        lengths, ids = self._lengths[field].tolist(), self._models[field].tolist()
        shapes: list[Shape] = []
        for size, length, shape_id in zip(sizes, lengths, ids, strict=True):
            shape = spec.shapes[shape_id]
            if shape is None:
                shape = tuple(axis or 0 for axis in column.shape)
            if mode == PACK:
                shapes.append((length, *shape[1:]))
            else:
                shapes.append(
                    (size, length, *shape[1:]) if mode == PAD and shape else (size, *shape)
                )
        return shapes

    def _companion(self, key: str, names: list[str], sizes: list[int]) -> Output:
        """The mask or the offsets that go with padded or packed fields."""
        spec, bounds = self.spec, self.request.bounds
        field = spec.names.index(names[0])
        rows = spec.run_rows.take(self._runs[field])
        if spec.modes[names[0]] == PACK:
            before = bounds + np.arange(len(bounds))
            ends = np.zeros(before[-1], np.int64)
            loops.write_offsets(rows, bounds, ends)
            return Output("int64", [(size + 1,) for size in sizes], before, ends)
        if not spec.columns[names[0]].shape:
            return Output("bool", [(size,) for size in sizes], bounds, rows.astype(bool))
        longest = self._lengths[field]
        runs = np.stack([rows, np.repeat(longest, sizes) - rows], axis=1).reshape(-1)
        mask = np.repeat(np.tile([True, False], len(rows)), runs)
        before = np.concatenate([[0], np.cumsum(longest * sizes)])
        return Output("bool", list(zip(sizes, longest.tolist(), strict=True)), before, mask)

    def _describe(self, field: int, position: int) -> str:
        name = self.spec.names[field]
        run = self._runs[field, position] - self.spec.tables.fields["first_run"][field]
        source = self.spec.columns[name].source_name(run)
        return f"frame {self.request.frames[position]}" + (f" ({source})" if source else "")

    def _mismatch(self, field: int, model: int, other: int) -> DataError:
        spec = self.spec
        name = spec.names[field]
        first, second = (
            spec.shapes[spec.tables.runs["shape"][self._runs[field, position]]]
            for position in (model, other)
        )
        remedy = 'Use collate="pad" or collate="pack" for a first axis of unequal length.'
        if second is None or first is None:
            return DataError(
                f"Field {name!r} is missing from {self._describe(field, other)}. With "
                'collate="pad" or collate="pack" a missing value has length zero or a false mask.'
            )
        if first[1:] != second[1:] or len(first) != len(second):
            remedy = 'collate="pad" and collate="pack" settle only a first axis of unequal length.'
        elif spec.columns[name].axis is None:
            remedy = f'To pad or pack this field too, name it: collate={{{name!r}: "pad", ...}}.'
        return DataError(
            f"Field {name!r} cannot be batched: {self._describe(field, model)} has shape {first}, "
            f"but {self._describe(field, other)} has shape {second}. {remedy}"
        )

    def bad_value(self, job: int) -> DataError:
        """The error for a job that its kernel refused. Only atom types can be refused."""
        tables = self.spec.tables
        stage = np.searchsorted(self.first_job, job, side="right") - 1
        recipe = np.searchsorted(tables.first_stage, stage, side="right") - 1
        users = np.argwhere(tables.runs["recipe"][self._runs] == recipe)
        field, position = users[job - self.first_job[stage]].tolist()
        run = tables.runs[self._runs[field, position]]
        known = int(self.spec.constants[run["index_map"] :][:4].view(np.int32)[0])
        source_id, offset, nbytes = self.extents[field * self._runs.shape[1] + position].tolist()
        source, stored = self.spec.sources[source_id], np.empty(0, np.uint8)
        if isinstance(source, File):
            stored = np.fromfile(source.name, np.uint8, nbytes, offset=offset)
        elif source is not None and hasattr(source, "decode"):  # Resident bytes are out of reach.
            memory, (at,) = source.decode(np.array([offset]))
            stored = memory.reshape(-1).view(np.uint8)[at : at + nbytes]
        name, swapped = self.spec.stages[stage].variant.source
        values = stored.view(carrier(name).newbyteorder("S" if swapped else "="))
        bad = values[~np.isin(values, np.arange(-1, known))]
        return DataError(
            f"{self._describe(field, position)} has "
            f"{f'the atom type {bad[0]}' if len(bad) else 'a bad atom type'}, but its type map has "
            f"{known} names (types 0 to {known - 1}, and -1 for a virtual atom). Is a name "
            "missing from type_map.raw, or do the types start at 1?"
        )
