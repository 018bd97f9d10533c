"""The compiled loops of planning: all that runs once per frame and field."""

from framefeed.base.dtypes import Ints
from framefeed.jit import records as t
from framefeed.jit.compiling import compiled_brief


@compiled_brief
def locate(
    fields: Ints, starts: Ints, runs: Ints, frames: Ints, found: Ints, extents: Ints
) -> None:
    """Write the run and the extent of each field of each frame."""
    count = frames.shape[1]
    for field in range(len(fields)):
        first, lookup = fields[field, t.FIRST], fields[field, t.LOOKUP]
        follows = field > 0 and fields[field, t.LOCATION] == fields[field - 1, t.LOCATION]
        step = first - fields[field - 1, t.FIRST]
        for i in range(count):
            frame = frames[lookup, i]
            if follows:
                run = found[field - 1, i] + step
            else:
                run, span = first, fields[field, t.LAST] - first
                while span > 1:
                    half = span >> 1
                    run += half if starts[run + half] <= frame else 0
                    span -= half
            found[field, i] = run
            at = field * count + i
            extents[at, t.SOURCE] = runs[run, t.SOURCE]
            extents[at, t.OFFSET] = (
                runs[run, t.OFFSET] + (frame - starts[run]) * runs[run, t.STRIDE]
            )
            extents[at, t.NBYTES] = runs[run, t.NBYTES]


@compiled_brief
def measure(
    fields: Ints, runs: Ints, shapes: Ints, first_stage: Ints, stages: Ints,
    found: Ints, bounds: Ints, batches: Ints, first_job: Ints, totals: Ints,
) -> bool:  # fmt: skip
    """Size each batch of each field, and count each stage's jobs.

    `batches[0]` gets the elements before each batch, `[1]` its first-axis length under padding or
    packing, and `[2]` the shape id of one of its frames. `totals[0]` gets the bytes needed between
    stages. On False, `totals` holds a field and two of its frames that do not go together.
    """
    scratch = 0
    for field in range(len(fields)):
        mode, filled = fields[field, t.MODE], 0
        for batch in range(len(bounds) - 1):
            model, rows, longest, elements, largest = -1, 0, 0, 0, 0
            model_shape = runs[found[field, bounds[batch]], t.SHAPE]
            for i in range(bounds[batch], bounds[batch + 1]):
                run = found[field, i]
                shape, recipe = runs[run, t.SHAPE], runs[run, t.RECIPE]
                size = shapes[shape, t.ELEMENTS]
                if fields[field, t.FIXED] < 0:
                    absent = shapes[shape, t.TAIL] == t.ABSENT
                    if model < 0 and not absent:
                        model, model_shape = i, shape
                    if mode == t.STACK:
                        fits = shape == model_shape and not absent
                    else:
                        fits = absent or shapes[shape, t.TAIL] == shapes[model_shape, t.TAIL]
                    if not fits:
                        totals[0], totals[1], totals[2] = field, model, i
                        return False
                rows += shapes[shape, t.ROWS]
                elements += size
                longest = max(longest, shapes[shape, t.ROWS])
                largest = max(largest, size)
                last = first_stage[recipe + 1] - 1
                first_job[last + 1] += 1
                for stage in range(first_stage[recipe], last):
                    first_job[stage + 1] += 1
                    count = (
                        size if stages[stage, t.STAGE_COUNT] < 0 else stages[stage, t.STAGE_COUNT]
                    )
                    scratch += (count * stages[stage, t.STAGE_ITEMSIZE] + 15) & -16
            if mode == t.PAD:
                largest = max(largest, fields[field, t.LEAST])
                elements = largest * (bounds[batch + 1] - bounds[batch])
            filled += elements
            batches[0, field, batch + 1] = filled
            batches[1, field, batch] = rows if mode == t.PACK else longest
            batches[2, field, batch] = model_shape
    for stage in range(len(stages)):
        first_job[stage + 1] += first_job[stage]
    totals[0] = scratch
    return True


@compiled_brief
def write_jobs(
    fields: Ints, runs: Ints, shapes: Ints, first_stage: Ints, stages: Ints,
    found: Ints, bounds: Ints, before: Ints, next_job: Ints,
    sources: Ints, targets: Ints, constants: int, scratch: int, jobs: Ints,
) -> None:  # fmt: skip
    """Write every stage's jobs, given the address of each extent and of each batch's tensors."""
    frames = found.shape[1]
    for field in range(len(fields)):
        padded, shift_by = fields[field, t.MODE] == t.PAD, fields[field, t.SHIFT_BY]
        for batch in range(len(bounds) - 1):
            target, shift = targets[field, batch], 0
            room = (before[field, batch + 1] - before[field, batch]) // (
                bounds[batch + 1] - bounds[batch]
            )
            for i in range(bounds[batch], bounds[batch + 1]):
                run = found[field, i]
                recipe, size = runs[run, t.RECIPE], shapes[runs[run, t.SHAPE], t.ELEMENTS]
                source, aux = sources[field * frames + i], runs[run, t.AUX]
                table = constants + runs[run, t.TABLE] if runs[run, t.TABLE] else 0
                last = first_stage[recipe + 1] - 1
                for stage in range(first_stage[recipe], last + 1):
                    job = next_job[stage]
                    next_job[stage] = job + 1
                    jobs[job, t.JOB_SOURCE] = source
                    jobs[job, t.JOB_TABLE] = table
                    if stage == last:
                        written = room if padded else size
                        jobs[job, t.JOB_TARGET] = target
                        jobs[job, t.JOB_COUNT] = size
                        jobs[job, t.JOB_ROOM] = written
                        jobs[job, t.JOB_AUX] = aux + shift
                        target += written * stages[stage, t.STAGE_ITEMSIZE]
                    else:
                        count = (
                            size
                            if stages[stage, t.STAGE_COUNT] < 0
                            else stages[stage, t.STAGE_COUNT]
                        )
                        jobs[job, t.JOB_TARGET] = scratch
                        jobs[job, t.JOB_COUNT] = count
                        jobs[job, t.JOB_ROOM] = count
                        jobs[job, t.JOB_AUX] = aux
                        source, table, aux = scratch, 0, 0
                        scratch += (count * stages[stage, t.STAGE_ITEMSIZE] + 15) & -16
                if shift_by >= 0:
                    shift += shapes[runs[found[shift_by, i], t.SHAPE], t.ROWS]


@compiled_brief
def write_offsets(rows: Ints, bounds: Ints, ends: Ints) -> None:
    """Write where each frame's rows end in its batch, leaving a zero before each batch."""
    for batch in range(len(bounds) - 1):
        for i in range(bounds[batch], bounds[batch + 1]):
            ends[i + batch + 1] = ends[i + batch] + rows[i]
