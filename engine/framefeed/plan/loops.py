"""The compiled loops of planning: all that runs once per frame and field."""

from typing import Any

from framefeed.base.dtypes import Ints
from framefeed.jit.compiling import compiled_brief, inlined
from framefeed.jit.records import ABSENT, ALIGNMENT, PACK, PAD, STACK, Records


@compiled_brief
def find_runs(starts: Ints, frames: Ints, found: Ints) -> None:
    """Write the run of each stored frame over a zero in `found`.

    Each pass halves every search once, so the processor can overlap them.
    """
    span = len(starts) - 1
    while span > 1:
        half = span >> 1
        for i in range(len(frames)):
            found[i] += half * (starts[found[i] + half] <= frames[i])
        span -= half


@compiled_brief
def locate(
    fields: Records, starts: Ints, runs: Records, frames: Ints, found: Ints, extents: Records
) -> None:
    """Write the run and the extent of each field of each frame."""
    count = frames.shape[1]
    for number in range(len(fields)):
        field, previous = fields[number], fields[number - 1]
        first, stop, lookup = field.first_run, field.stop_run, field.lookup
        follows, step = (
            number > 0 and field.location == previous.location,
            first - previous.first_run,
        )
        for i in range(count):
            frame = frames[lookup, i]
            if follows:
                at = found[number - 1, i] + step
            else:
                at, span = first, stop - first
                while span > 1:
                    half = span >> 1
                    at += half if starts[at + half] <= frame else 0
                    span -= half
            found[number, i] = at
            run, extent = runs[at], extents[number * count + i]
            extent.source, extent.nbytes = run.source, run.nbytes
            extent.offset = run.offset + (frame - starts[at]) * run.stride


@inlined
def _scratch_size(stage: Any, elements: int) -> tuple[int, int]:
    """The elements that an early stage writes for a frame of `elements`, and the room they take."""
    count = elements if stage.count < 0 else stage.count
    return count, (count * stage.itemsize + ALIGNMENT - 1) & -ALIGNMENT


@compiled_brief
def measure(
    fields: Records, runs: Records, shapes: Records, first_stage: Ints, stages: Records,
    found: Ints, bounds: Ints, before: Ints, lengths: Ints, models: Ints, first_job: Ints,
) -> tuple[int, int, int, int]:  # fmt: skip
    """Size each batch of each field, and count each stage's jobs.

    `before` gets the elements before each batch, `lengths` its first-axis length under padding or
    packing, and `models` the shape id of one of its frames. Returns the bytes needed between
    stages, then -1 or else a field and two of its frames that do not go together.
    """
    scratch = 0
    for number in range(len(fields)):
        field = fields[number]
        mode, varies = field.mode, field.fixed < 0
        for batch in range(len(bounds) - 1):
            model, rows, longest, elements, largest = -1, 0, 0, 0, 0
            model_shape = runs[found[number, bounds[batch]]].shape
            for i in range(bounds[batch], bounds[batch + 1]):
                run = runs[found[number, i]]
                shape = shapes[run.shape]
                if varies:
                    absent = shape.tail == ABSENT
                    if model < 0 and not absent:
                        model, model_shape = i, run.shape
                    if mode == STACK:
                        fits = run.shape == model_shape and not absent
                    else:
                        fits = absent or shape.tail == shapes[model_shape].tail
                    if not fits:
                        return 0, number, model, i
                rows, longest = rows + shape.rows, max(longest, shape.rows)
                elements, largest = elements + shape.elements, max(largest, shape.elements)
                first, last = first_stage[run.recipe], first_stage[run.recipe + 1] - 1
                first_job[last + 1] += 1
                for stage in range(first, last):
                    first_job[stage + 1] += 1
                    scratch += _scratch_size(stages[stage], shape.elements)[1]
            if mode == PAD:
                elements = max(largest, field.least) * (bounds[batch + 1] - bounds[batch])
            before[number, batch + 1] = before[number, batch] + elements
            lengths[number, batch] = rows if mode == PACK else longest
            models[number, batch] = model_shape
    for stage in range(len(stages)):
        first_job[stage + 1] += first_job[stage]
    return scratch, -1, 0, 0


@compiled_brief
def write_jobs(
    fields: Records, runs: Records, shapes: Records, first_stage: Ints, stages: Records,
    found: Ints, bounds: Ints, before: Ints, next_job: Ints,
    targets: Ints, constants: int, scratch: int, jobs: Records, readers: Ints,
) -> None:  # fmt: skip
    """Write every stage's jobs, and in `readers` the job that reads each extent."""
    frames = found.shape[1]
    for number in range(len(fields)):
        padded, shift_by = fields[number].mode == PAD, fields[number].shift_by
        for batch in range(len(bounds) - 1):
            target, shift = targets[number, batch], 0
            elements = before[number, batch + 1] - before[number, batch]
            room = elements // (bounds[batch + 1] - bounds[batch])
            for i in range(bounds[batch], bounds[batch + 1]):
                run = runs[found[number, i]]
                source, size, aux = 0, shapes[run.shape].elements, run.aux
                index_map = constants + run.index_map if run.index_map else 0
                first, last = first_stage[run.recipe], first_stage[run.recipe + 1] - 1
                readers[number * frames + i] = next_job[first]
                for stage in range(first, last + 1):
                    job = jobs[next_job[stage]]
                    next_job[stage] += 1
                    job.source, job.index_map = source, index_map
                    if stage == last:
                        written = room if padded else size
                        job.target, job.count, job.room, job.aux = (
                            target,
                            size,
                            written,
                            aux + shift,
                        )
                        target += written * stages[stage].itemsize
                    else:
                        count, nbytes = _scratch_size(stages[stage], size)
                        job.target, job.count, job.room, job.aux = scratch, count, count, aux
                        source, index_map, aux, scratch = scratch, 0, 0, scratch + nbytes
                if shift_by >= 0:
                    shift += shapes[runs[found[shift_by, i]].shape].rows


@compiled_brief
def write_offsets(rows: Ints, bounds: Ints, ends: Ints) -> None:
    """Write where each frame's rows end in its batch, leaving a zero before each batch."""
    for batch in range(len(bounds) - 1):
        for i in range(bounds[batch], bounds[batch + 1]):
            ends[i + batch + 1] = ends[i + batch] + rows[i]
