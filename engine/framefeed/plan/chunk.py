"""The plan of one chunk: which extents to read, and which tensors to make of them."""

from itertools import pairwise
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from framefeed.base.dtypes import Array, Ints, Shape, carrier_dtype
from framefeed.base.errors import DataError
from framefeed.jit.records import EXTENT, JOB, PACK, PAD, Records
from framefeed.order.request import Request
from framefeed.plan import loops
from framefeed.plan.column import NO_AXIS
from framefeed.plan.spec import BatchSpec
from framefeed.routes.sources import read_frame


@runtime_checkable
class CheckingStage(Protocol):
    """A stage whose kernel refuses some stored values, and that can say what is wrong with them."""

    def explain_refusal(self, values: Array, index_map: Array) -> str:
        """Return what the error says after it has named the frame.

        `values` are the frame's, as stored, and empty if they cannot be read again. `index_map`
        holds the spec's constants as bytes, from the start of the job's index map on.
        """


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
    """Plain arrays that describe one chunk. They say nothing of the device or the read route.

    An executor fetches the `extents`, allocates the `outputs`, and runs the `jobs`. In the methods,
    `field` is a column's number in the spec, and `position` is a frame's among the request's.

    Args:
        spec: What is the same for all chunks of the dataset.
        request: The frames of each batch.

    Attributes:
        extents: An `EXTENT` for each frame of the first field, then of the second, and so on.
        before: For each field, the output elements before each batch, then the total.
        first_job: The first job of each stage, then the total.
        scratch_bytes: The memory that holds frames between two stages.
        output_bytes: The size of all batches, without their masks, offsets and frame numbers.

    Raises:
        DataError: Some frames cannot share their batch.
    """

    def __init__(self, spec: BatchSpec, request: Request) -> None:
        self.spec, self.request = spec, request
        tables = spec.tables
        frames, bounds = request
        fields, batches = len(tables.fields), len(bounds) - 1

        stored = np.array([frames if i is None else i[frames] for i in spec.lookups], np.int64)
        self._runs = np.empty((fields, len(frames)), np.int64)
        """For each field, the run that holds each frame."""
        self.extents: Records = np.empty(self._runs.size, EXTENT)
        loops.locate(tables.fields, tables.starts, tables.runs, stored, self._runs, self.extents)
        spec.box_extents.resolve(self.extents)

        self.before = np.zeros((fields, batches + 1), np.int64)
        self._lengths = np.empty((fields, batches), np.int64)
        """For each field, each batch's longest frame or, if it is packed, all its rows."""
        self._shape_ids = np.empty((fields, batches), np.int64)
        """For each field, the shape of one frame of each batch."""
        self.first_job = np.zeros(len(spec.stages) + 1, np.int64)
        self.scratch_bytes, bad_field, position, other = loops.measure(
            fields=tables.fields,
            runs=tables.runs,
            shapes=tables.shapes,
            first_stage=tables.first_stage,
            stages=tables.stages,
            found=self._runs,
            bounds=bounds,
            before=self.before,
            lengths=self._lengths,
            shape_ids=self._shape_ids,
            first_job=self.first_job,
        )
        if bad_field >= 0:
            raise self._mismatch_error(bad_field, position, other)
        self.output_bytes = int(self.before[:, -1] @ spec.itemsizes)

    def jobs(self, targets: Ints, constants: int, scratch: int) -> tuple[Records, Ints]:
        """Return the kernels' jobs, and the number of the job that reads each extent.

        The caller has to fill in the `source` of those. The arguments are addresses on the device,
        of memory that it keeps alive while the jobs run: `targets[field, batch]` for the outputs,
        the spec's constants, and `scratch_bytes` of scratch.
        """
        tables = self.spec.tables
        jobs = np.empty(self.first_job.item(-1), JOB)
        readers = np.empty(len(self.extents), np.int64)
        loops.write_jobs(
            fields=tables.fields,
            runs=tables.runs,
            shapes=tables.shapes,
            first_stage=tables.first_stage,
            stages=tables.stages,
            found=self._runs,
            bounds=self.request.bounds,
            before=self.before,
            next_job=self.first_job.copy(),
            targets=targets,
            constants=constants,
            scratch=scratch,
            jobs=jobs,
            readers=readers,
        )
        return jobs, readers

    def outputs(self) -> list[Output]:
        """Return the output for each of the spec's `names`."""
        spec = self.spec
        frames, bounds = self.request
        sizes = [stop - start for start, stop in pairwise(bounds.tolist())]
        equal_sizes = sizes.count(sizes[0]) == len(sizes)
        outputs = []
        for field, (name, column) in enumerate(spec.columns.items()):
            mode, only = spec.modes[name], column.shapes[0]
            if equal_sizes and len(column.shapes) == 1 and only is not None and mode != PACK:
                shapes = [(sizes[0], *only)] * len(sizes)
            else:
                shapes = self._batch_shapes(field, name, sizes)
            outputs.append(Output(column.dtype, shapes, self.before[field]))
        outputs += [self._companion(names[0], sizes) for names in spec.companions.values()]
        return [*outputs, Output("int64", [(size,) for size in sizes], bounds, frames)]

    def _batch_shapes(self, field: int, name: str, sizes: list[int]) -> list[Shape]:
        """Return the shape of a field's tensor in each batch, given the frames in each."""
        spec = self.spec
        mode, column = spec.modes[name], spec.columns[name]
        lengths = self._lengths[field].tolist()
        tail = column.shape[1:]
        if mode == PACK and None not in tail:
            return [(length, *tail) for length in lengths]  # type: ignore[arg-type]
        shape_ids = self._shape_ids[field].tolist()
        shapes: list[Shape] = []
        for size, length, shape_id in zip(sizes, lengths, shape_ids, strict=True):
            shape = spec.shapes[shape_id]
            if shape is None:  # No frame of this batch has a value.
                shape = tuple(axis or 0 for axis in column.shape)
            if mode == PACK:
                shapes.append((length, *shape[1:]))
            elif mode == PAD and shape:
                shapes.append((size, length, *shape[1:]))
            else:
                shapes.append((size, *shape))
        return shapes

    def _companion(self, name: str, sizes: list[int]) -> Output:
        """Make the mask or the offsets that go with a padded or packed field."""
        spec, bounds = self.spec, self.request.bounds
        field = spec.names.index(name)
        rows = spec.run_rows.take(self._runs[field])
        if spec.modes[name] == PACK:
            before = bounds + np.arange(len(bounds))
            ends = np.zeros(before[-1], np.int64)
            loops.write_offsets(rows, bounds, ends)
            return Output("int64", [(size + 1,) for size in sizes], before, ends)
        if not spec.columns[name].shape:
            return Output("bool", [(size,) for size in sizes], bounds, rows.astype(bool))
        longest = self._lengths[field]
        # A frame's line of the mask is true for each of its rows, and false for each of padding.
        counts = np.stack([rows, np.repeat(longest, sizes) - rows], axis=1).reshape(-1)
        mask = np.repeat(np.tile([True, False], len(rows)), counts)
        before = np.concatenate([[0], np.cumsum(longest * sizes)])
        return Output("bool", list(zip(sizes, longest.tolist(), strict=True)), before, mask)

    def _describe(self, field: int, position: int) -> str:
        """Return what a message calls a frame: its number, and its source in this field."""
        name = self.spec.names[field]
        run = self._runs[field, position] - self.spec.tables.fields["first_run"][field]
        source = self.spec.columns[name].source_name(run)
        return f"frame {self.request.frames[position]}" + (f" ({source})" if source else "")

    def _mismatch_error(self, field: int, model: int, other: int) -> DataError:
        """Return the error for the frames at two positions, which cannot share a batch."""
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
        elif spec.columns[name].axis is NO_AXIS:
            remedy = f'To pad or pack this field too, name it: collate={{{name!r}: "pad", ...}}.'
        return DataError(
            f"Field {name!r} cannot be batched: {self._describe(field, model)} has shape {first}, "
            f"but {self._describe(field, other)} has shape {second}. {remedy}"
        )

    def bad_value(self, job: int) -> DataError:
        """Return the error for a job whose kernel refused a stored value."""
        tables = self.spec.tables
        stage_id = np.searchsorted(self.first_job, job, side="right") - 1
        recipe = np.searchsorted(tables.first_stage, stage_id, side="right") - 1
        # A stage's jobs are in the order of the fields and frames that have its recipe.
        users = np.argwhere(tables.runs["recipe"][self._runs] == recipe)
        field, position = users[job - self.first_job[stage_id]].tolist()
        frame = self._describe(field, position)
        stage = self.spec.stages[stage_id]
        if not isinstance(stage, CheckingStage):
            return DataError(f"{frame} has a value that its kernel refused.")
        source_id, offset, nbytes = self.extents[field * self._runs.shape[1] + position].tolist()
        source = self.spec.sources[source_id]
        stored = None if source is None else read_frame(source, offset, nbytes)
        name, swapped = stage.variant.source
        values = np.frombuffer(
            stored or b"", carrier_dtype(name).newbyteorder("S" if swapped else "=")
        )
        run = tables.runs[self._runs[field, position]]
        index_map = self.spec.constants[run["index_map"] :]
        return DataError(f"{frame} {stage.explain_refusal(values, index_map)}")
