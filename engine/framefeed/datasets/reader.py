"""Any other format, through an object that gives a dict of arrays for each index."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array, Element, Ints, Shape, stored_element
from framefeed.base.errors import DataError
from framefeed.base.locks import lock_for
from framefeed.datasets.contents import Contents
from framefeed.datasets.dataset import Dataset
from framefeed.datasets.fields import common_type
from framefeed.datasets.runs import absent_run, conversion
from framefeed.formats.arrays import require_frame
from framefeed.formats.memory import plain_array
from framefeed.jit.records import ALIGNMENT
from framefeed.order.membership import Membership
from framefeed.plan.column import Column, Run, column_of

_MOST_SAMPLES = 1 << 32
_Kind = tuple[Element, Shape] | None
"""A value's type and shape, or None where a sample lacks it."""


def from_reader(reader: Any) -> Dataset:
    """Wrap an object with `__len__` whose `__getitem__` gives a dict of arrays, tensors or numbers.

    When fields or batches are first asked for, every sample is read once to learn its shapes,
    which may not change afterwards. One thread at a time calls the reader.
    """
    if isinstance(reader, str) or not all(hasattr(reader, m) for m in ("__len__", "__getitem__")):
        raise TypeError(
            f"A reader needs __len__ and __getitem__, and gives dicts; got {reader!r:.80}."
        )
    length = len(reader)
    if not length:
        raise DataError(f"The reader {type(reader).__name__} is empty, so its fields are unknown.")
    if length > _MOST_SAMPLES:
        raise DataError(
            f"The reader {type(reader).__name__} has {length:,} samples, and the limit is 2**32, "
            "since each is read to learn its shapes."
        )
    columns = partial(_columns, reader, length)
    return Dataset(Contents(columns, (type(reader).__name__,), Membership.from_lengths([length])))


class _Samples:
    """A decoder for all fields at once, so that a sample is read once for each chunk.

    Its frame `i * len(keys) + k` is value `k` of sample `i`.
    """

    def __init__(self, reader: Any) -> None:
        self._reader, self.name = reader, f"the reader {type(reader).__name__}"
        self.kinds: dict[str, tuple[list[int], list[_Kind]]] = {}
        """For each key: the samples at which its kind changes, and the kind from there on."""

    def read(self, index: int) -> dict[str, tuple[_Kind, bytes]]:
        # The bytes are copied under the lock, because a reader may reuse its arrays.
        with lock_for(self._reader):
            sample = self._reader[index]
            if not isinstance(sample, Mapping) or not all(isinstance(key, str) for key in sample):
                raise DataError(
                    f"Sample {index} of {self.name} is {sample!r:.80}, but a dict of name to "
                    "array was expected."
                )
            return {
                key: self._value(value, key, index)
                for key, value in sample.items()
                if value is not None
            }

    def _value(self, value: Any, key: str, index: int) -> tuple[_Kind, bytes]:
        name = f"{key!r} in sample {index} of {self.name}"
        try:
            # With no index in its text, Python shows a warning once, not for every sample.
            array, known_as = plain_array(value, f"{key!r} in {self.name}")
        except ValueError as error:
            raise DataError(f"{name} is not an array: {error}") from None
        require_frame(name, array.shape)
        return (stored_element(array.dtype, name, known_as), array.shape), array.tobytes()

    def survey(self, length: int) -> None:
        for index in range(length):
            try:
                sample = self.read(index)
            except (IndexError, StopIteration) as error:  # A loop would take these for the end.
                raise DataError(f"Sample {index} of {self.name} raised {error!r}.") from error
            for key in sample:
                if key not in self.kinds:
                    self.kinds[key] = ([0], [None]) if index else ([], [])
            for key, (starts, kinds) in self.kinds.items():
                kind = sample[key][0] if key in sample else None
                if not kinds or kinds[-1] != kind:
                    starts.append(index)
                    kinds.append(kind)

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        keys, memory, offsets = list(self.kinds), bytearray(), []
        current, sample = -1, {}
        for frame in frames.tolist():
            index, key = frame // len(keys), keys[frame % len(keys)]
            if index != current:
                current, sample = index, self.read(index)
            starts, kinds = self.kinds[key]
            kind, content = sample.get(key, (None, b""))
            if kind != (known := kinds[bisect_right(starts, index) - 1]):
                raise DataError(
                    f"{key!r} in sample {index} of {self.name} was {_words(known)} when the "
                    f"dataset was first used, but is now {_words(kind)}."
                )
            offsets.append(len(memory))
            memory += content + bytes(-len(content) % ALIGNMENT)
        return np.frombuffer(memory, np.uint8), np.array(offsets, np.int64)


def _words(kind: _Kind) -> str:
    return "missing" if kind is None else f"{kind[0].name} of shape {kind[1]}"


def _columns(reader: Any, length: int) -> dict[str, Column]:
    samples = _Samples(reader)
    samples.survey(length)
    if not samples.kinds:
        raise DataError(f"No sample of {samples.name} has a value.")
    columns, step = {}, len(samples.kinds)
    for number, (key, (starts, kinds)) in enumerate(samples.kinds.items()):
        dtype, runs = common_type(kind[0].name for kind in kinds if kind), []
        for start, stop, kind in zip(starts, [*starts[1:], length], kinds, strict=True):
            if kind is None:
                runs.append(absent_run(stop - start, dtype))
            else:
                element, shape = kind
                place = start * step + number, step, math.prod(shape) * element.size
                runs.append(Run(stop - start, samples, shape, conversion(element, dtype), *place))
        columns[key] = column_of(runs)
    return columns
