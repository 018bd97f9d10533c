"""The CPU kernels that work on rows and atoms. `stages` says what each one does.

A kernel takes the addresses of its parameters and jobs, and returns the first bad job or -1.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from framefeed.cpu.convert import convert, storage
from framefeed.jit import copy_bytes, view
from framefeed.stages import Variant
from framefeed.tables import (
    JOB_AUX,
    JOB_COUNT,
    JOB_ROOM,
    JOB_SOURCE,
    JOB_TABLE,
    JOB_TARGET,
    JOB_WIDTH,
)

Kernel: TypeAlias = Callable[[int, int, int], int]

_UNBOUNDED = 1 << 40  # The length given to a source whose rows a table picks.


def rows_kernel(variant: Variant) -> Kernel:
    (source, swapped), target = variant.source, variant.target
    source_storage, target_storage = storage(source), storage(target)
    plain, itemsize = source == target and not swapped, variant.source.size
    integers = "int" in target

    def rows(params_address: int, jobs_address: int, job_count: int) -> int:
        params = view(params_address, 6, "int64")
        width, repeat, broadcast, hessian = params[0], params[1], params[2], params[3]
        fill, zero = convert(params[5], "int64", False, target), convert(0, "int64", False, target)
        for number in range(job_count):
            job = view(jobs_address + number * JOB_WIDTH * 8, JOB_WIDTH, "int64")
            count = job[JOB_COUNT]
            values = view(job[JOB_SOURCE], _UNBOUNDED, source_storage)
            out = view(job[JOB_TARGET], job[JOB_ROOM], target_storage)
            if job[JOB_TABLE] == 0 and repeat == 1 and not broadcast:
                if plain and count > 16:
                    copy_bytes(job[JOB_TARGET], job[JOB_SOURCE], count * itemsize)
                else:
                    for i in range(count):
                        out[i] = convert(values[i], source, swapped, target)
            else:
                # Unsigned indices spare the test for negative ones.
                table = view(job[JOB_TABLE], _UNBOUNDED, "int32")
                vectors = width == 3 and repeat == 1 and not broadcast and not hessian
                for row in range(count // width):
                    if hessian:
                        atoms = job[JOB_AUX]
                        line = row // atoms
                        picked = (table[line // 3] * 3 + line % 3) * atoms + table[row % atoms]
                    else:
                        picked = table[row] if job[JOB_TABLE] else 0 if broadcast else row
                    if picked < 0:
                        for k in range(width):
                            out[np.uint64(row * width + k)] = zero
                    elif vectors:
                        for k in range(3):
                            value = values[np.uint64(picked * 3 + k)]
                            out[np.uint64(row * 3 + k)] = convert(value, source, swapped, target)
                    elif repeat == 1:
                        for k in range(width):
                            value = values[np.uint64(picked * width + k)]
                            out[np.uint64(row * width + k)] = convert(
                                value, source, swapped, target
                            )
                    else:
                        for k in range(width):
                            value = values[np.uint64((picked * width + k) // repeat)]
                            out[np.uint64(row * width + k)] = convert(
                                value, source, swapped, target
                            )
            if integers and params[4]:
                shift = convert(job[JOB_AUX], "int64", False, target)
                for i in range(count):
                    out[i] += shift
            for i in range(count, job[JOB_ROOM]):
                out[np.uint64(i)] = fill
        return -1

    return rows


def types_kernel(variant: Variant) -> Kernel:
    source, swapped = variant.source
    source_storage = storage(source)

    def types(params_address: int, jobs_address: int, job_count: int) -> int:
        tally = view(params_address, 1, "int64")[0]
        for number in range(job_count):
            job = view(jobs_address + number * JOB_WIDTH * 8, JOB_WIDTH, "int64")
            atoms, known = job[JOB_AUX], view(job[JOB_TABLE], 1, "int32")[0]
            table = view(job[JOB_TABLE] + 4, known, "int32")
            values = view(job[JOB_SOURCE], atoms, source_storage)
            out = view(job[JOB_TARGET], job[JOB_COUNT], "int32")
            if tally:
                for i in range(len(out)):
                    out[i] = atoms if i < 2 else 0
            for i in range(atoms):
                value = convert(values[i], source, swapped, "float64")
                if not (-1 <= value < known and value == np.int64(value)):
                    return number
                if not tally:
                    out[i] = -1 if value < 0 else table[np.int64(value)]
                elif value >= 0:
                    out[2 + table[np.int64(value)]] += 1
        return -1

    return types


def sums_kernel(variant: Variant) -> Kernel:
    (source, swapped), work = variant.source, variant.work
    source_storage = storage(source)

    def sums(params_address: int, jobs_address: int, job_count: int) -> int:
        for number in range(job_count):
            job = view(jobs_address + number * JOB_WIDTH * 8, JOB_WIDTH, "int64")
            width, table = job[JOB_COUNT], view(job[JOB_TABLE], job[JOB_AUX], "int32")
            values = view(job[JOB_SOURCE], _UNBOUNDED, source_storage)
            out = view(job[JOB_TARGET], width, "float64")
            for k in range(width):
                total = 0.0
                for row in range(job[JOB_AUX]):
                    picked = table[row] if job[JOB_TABLE] else row
                    if picked >= 0:
                        value = convert(values[picked * width + k], source, swapped, work)
                        total += convert(value, work, False, "float64")
                out[k] = total
        return -1

    return sums


def random_kernel(_: Variant) -> Kernel:
    def random(params_address: int, jobs_address: int, job_count: int) -> int:
        key = np.uint64(view(params_address, 1, "int64")[0])
        for number in range(job_count):
            job = view(jobs_address + number * JOB_WIDTH * 8, JOB_WIDTH, "int64")
            out = view(job[JOB_TARGET], job[JOB_COUNT], "float32")
            first = job[JOB_SOURCE] * len(out)
            for i in range(len(out)):
                # SplitMix64, at the element's position in the whole field.
                x = key + np.uint64(first + i) * np.uint64(0x9E3779B97F4A7C15)
                x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
                x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
                out[i] = np.float32(np.int32(x >> np.uint64(40))) * np.float32(2.0**-24)
        return -1

    return random
