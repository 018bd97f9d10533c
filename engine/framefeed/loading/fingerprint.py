"""How a saved state knows its data.

A state's `dataset` is a digest of the frames. Where several files were joined, two more follow it,
each after a hyphen: one of the files' names in any order, and one of their order. The oldest states
have only the first.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.base.errors import printable
from framefeed.base.locks import cached_property
from framefeed.datasets.contents import Contents
from framefeed.datasets.host_read import ValueReader
from framefeed.datasets.patches.files import cutting_numbers
from framefeed.formats.numeric_order import TextOrder
from framefeed.loading.resident import as_stored_bytes
from framefeed.plan.column import Column
from framefeed.routes.node_cache import NodeCache
from framefeed.routes.remote import RemoteReader

_MOST_EARLY_BYTES = 1 << 28  # Of a frame, stored and delivered.
_MOST_LISTED_PATHS = 100
_DIGEST_STEP = 1 << 18
_MOST_SAMPLED_PICKS = 1 << 22  # Saved states depend on this.


class Fingerprint:
    """What tells one dataset from another in a saved state.

    It covers the parts' lengths, the frames that a subset picks, how patches are cut, the stored
    bytes of two frames of the first field, and the order of the files. Their folder, names and
    times may change, and so may the ops.

    Args:
        data: The dataset's contents.
        frame_bytes: The most that loading a frame takes. Huge frames are read only when needed.
        cache: The node cache to read them through, if any.
        has_epoch_size: Whether the loader has one. Then, as with patches, a subset may be far too
            long to go through, so its picks are only sampled. Other states have a digest of all.
    """

    def __init__(
        self, data: Contents, frame_bytes: float, cache: NodeCache | None, has_epoch_size: bool
    ) -> None:
        is_sampled = has_epoch_size or bool(data.patches)
        self._pick_step = len(data) // _MOST_SAMPLED_PICKS + 1 if is_sampled else 1
        self._data = data
        self._cache = cache
        self._sample: list[Array] | None = None
        # The frames are read now, because a job that saves its state may have lost its files. An
        # error is left for the first batch or state to raise.
        if frame_bytes <= _MOST_EARLY_BYTES:
            with suppress(Exception):
                self._sample = _read_two_frames(data, cache)

    @cached_property
    def digest(self) -> str:
        """The fingerprint, as a state holds it."""
        return "-".join([self._frames_digest, *self._file_digests])

    def require_same_order(self, saved: object) -> None:
        """Raise `ValueError` if a state's `dataset` is from these files in another order."""
        _, *files = str(saved).split("-")
        if not files and self._data.file_order.text_orders:
            raise _text_order_error(self._data.file_order.text_orders)
        same_names = files[:1] == self._file_digests[:1]
        if same_names and files != self._file_digests:
            raise ValueError(
                "The state was saved with other data: the same files as in "
                f"{printable(self._data.description)}, but in another order. Pass them in the "
                "order that they had then."
            )

    def require_same_frames(self, saved: object) -> None:
        """Raise `ValueError` unless a state's `dataset` has the digest of these frames."""
        frames = str(saved).partition("-")[0]
        if frames != self._frames_digest:
            cutting = " So must shape, step, at and select." if self._data.patches else ""
            raise ValueError(
                f"The state was saved with other data: dataset is {frames!r} in the state, but "
                f"{self._frames_digest!r} here. That digest covers the lengths of the parts and "
                f"two frames of the first field, which must be the same on every read.{cutting}"
            )

    @cached_property
    def _file_digests(self) -> list[str]:
        """The digests of the files' names and of their order; none if nothing was joined."""
        lists = [_without_folder(names) for names in self._data.file_order.lists if len(names) > 1]
        if not lists:
            return []
        return [_digest_lists(map(sorted, lists)), _digest_lists(lists)]

    @cached_property
    def _frames_digest(self) -> str:
        """The digest of the parts' lengths, of a subset's choice, and of two frames."""
        data = self._data
        sample = self._sample or _read_two_frames(data, self._cache)
        self._sample = None  # Only the digest is kept.
        picked = [_source_numbers(data.numbering.column, self._pick_step)] if data.numbering else []
        if data.patches:
            picked.append(cutting_numbers(data.patches))
        return digest_arrays(data.frame_parts.starts, data.frame_parts.ids, *picked, *sample)


def _without_folder(names: tuple[str, ...]) -> list[str]:
    """Return the names without the folder that they share, so that the data may be moved."""
    # By characters, since `commonpath` would rewrite URLs and refuse a mix with relative names.
    start = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071
    return [name[start:] for name in names]


def _digest_lists(lists: Iterable[list[str]]) -> str:
    """Return a short hash of lists of names. The order of the lists, as of fields, is left out."""
    return hashlib.blake2b(ascii(sorted(lists)).encode(), digest_size=4).hexdigest()


def _text_order_error(text_orders: Iterable[TextOrder]) -> ValueError:
    """Return the refusal of a state that counts the frames of files which were sorted as text."""
    lists = {location: list(paths) for location, paths in text_orders}
    remedies = [
        f"in place of {location!r}, pass {paths!r}"
        if len(paths) <= _MOST_LISTED_PATHS
        else f"in place of {location!r}, pass this error's lists[{location!r}], which has "
        f"{len(paths):,} paths and starts with {paths[:3]!r}"
        for location, paths in lists.items()
    ]
    error = ValueError(
        "The state was saved with other data: its release sorted files as text, and they now come "
        f"in numeric order. To go on with it, {'; and '.join(remedies)}."
    )
    error.lists = lists  # type: ignore[attr-defined]
    return error


def digest_arrays(*arrays: Array | Iterator[Array]) -> str:
    """Return a short hash of some arrays' values. An array may be given in pieces."""
    digest = hashlib.blake2b(digest_size=8)
    for array in arrays:
        pieces = array if isinstance(array, Iterator) else [array]
        for piece in pieces:
            digest.update(piece.astype(piece.dtype.newbyteorder("<")).tobytes())
        digest.update(b"|")
    return digest.hexdigest()


def _source_numbers(numbering: Column, step: int) -> Iterator[Array]:
    """Yield the number that each `step`-th frame of a subset had in the whole, in small pieces."""
    piece = _DIGEST_STEP * step
    for first in range(0, len(numbering), piece):
        yield numbering.offsets(np.arange(first, min(first + piece, len(numbering)), step))


def _read_two_frames(data: Contents, cache: NodeCache | None) -> list[Array]:
    """Read the stored bytes of the first field's middle and last frames.

    The list holds them as one array, and is empty for an empty dataset.
    """
    if not len(data):
        return []
    column = as_stored_bytes(next(iter(data.columns.values())))
    # A column of just these two, so that the cost does not grow with the number of files.
    frames = np.array([len(data) // 2, len(data) - 1])
    runs = column.runs[column.find_runs(frames)]
    sources = None, *(column.sources[source] for source in runs["source"])
    runs["source"] = [1, 2]
    runs["offset"] = column.offsets(frames)
    pair = replace(column, starts=np.arange(3), runs=runs, sources=sources, index=None)
    return [ValueReader(pair, RemoteReader(cache)).read(np.arange(2))]
