"""Which extents go straight to the GPU, and which through pinned host memory."""

import os
import random
from collections.abc import Callable
from functools import partial

import numpy as np

from framefeed.base.dtypes import Ints
from framefeed.base.errors import DataError
from framefeed.base.optional import installed, require
from framefeed.devices.cuda import device as hardware
from framefeed.devices.cuda import known
from framefeed.devices.cuda.first_use import cause_of_failure, give_up
from framefeed.jit.records import Records
from framefeed.read import direct, gds, mounts, page_cache
from framefeed.read.files import Files
from framefeed.read.stores import LOCAL

_CACHE_SAMPLES = 4
_TRIAL_BYTES = 64 << 10
_NONE = np.empty(0, np.int64)


def cufile_state() -> gds.CuFileState:
    """Start cuFile if kvikio would use it, and say what it can do. Call inside `Device.using`."""
    # With no driver, opening cuFile hangs.
    if not (hardware.device_count() and installed("kvikio") and direct.usable_here()):
        return gds.CuFileState()
    try:
        defaults = require("kvikio.defaults")
        if defaults.is_compat_mode_preferred():
            return gds.CuFileState()
        if cause := cause_of_failure("cuFile", hardware.open_cufile):
            return gds.CuFileState(error=cause)
        forced = defaults.get("compat_mode") == require("kvikio").CompatMode.OFF
        return gds.CuFileState.of(hardware.cufile_properties(), forced)
    except Exception as error:  # An image may bring a kvikio older than the one we ask for.
        return gds.CuFileState(error=str(error))


class Routing:
    """`io="direct"` takes any local file. `io="auto"` takes those that GDS can serve, from larger
    sizes, unless they are in the page cache.

    `verify` raises unless a known chunk comes out right by the direct route.
    """

    def __init__(
        self, files: Files, io: str, verify: Callable[[known.Known], object] | None
    ) -> None:
        self._files, self._named, self._verify = files, io == "direct", verify
        self._least_bytes = direct.LEAST_BYTES if self._named else direct.AUTO_BYTES
        large = np.flatnonzero(files.sizes >= self._least_bytes).tolist()
        wanted = [i for i in large if io in ("auto", "direct") and files.by_id[i].store is LOCAL]
        if self._named:
            self.state = cufile_state() if wanted else gds.CuFileState()
        else:
            wanted, self.state = self._served_by_gds(wanted)
        self._eligible = np.zeros(len(files.sizes), np.bool_)
        self._eligible[wanted] = True
        self._tried = np.full(len(files.sizes), verify is None)
        self._any, self._random = bool(wanted), random.Random()

    def _served_by_gds(self, sources: list[int]) -> tuple[list[int], gds.CuFileState]:
        mounted = mounts.mounts() if sources else {}

        def kind(source: int) -> str:
            return mounts.file_system(self._files.by_id[source].name, mounted)

        # Starting cuFile is slow, and takes device memory.
        capable = any(kind(source) in gds.CAPABLE for source in sources)
        state = cufile_state() if capable else gds.CuFileState()
        if state.error:
            self._give_up(f"cuFile did not start: {state.error}")
        set_up = state.module or state.peer_to_peer
        return [source for source in sources if set_up and state.serves(kind(source))], state

    def choose(self, extents: Records, fields: int) -> Ints:
        """The positions of the extents to read directly. Each field is decided as a whole."""
        if not self._any:
            return _NONE
        eligible = self._eligible[extents["source"]] & (extents["nbytes"] > 0)
        chosen = [_NONE]
        for field, mask in enumerate(eligible.reshape(fields, -1)):
            positions = np.flatnonzero(mask) + field * len(mask)
            own = extents.take(positions)
            if direct.large_enough(own, self._least_bytes):
                self._files.confirm(np.unique(own["source"]))
                if self._named or not self._cached(own):
                    self._try_new_files(own)
                    chosen.append(positions[self._eligible[own["source"]]])
        return np.concatenate(chosen)

    def _cached(self, extents: Records) -> bool:
        """Going by a few pages, picked anew each time, since asking may fetch them."""
        for _ in range(_CACHE_SAMPLES):
            source, offset, nbytes = extents[self._random.randrange(len(extents))].tolist()
            path = self._files.by_id[source].name
            if not page_cache.is_cached(path, offset + self._random.randrange(nbytes)):
                return False
        return True

    def _try_new_files(self, extents: Records) -> None:
        """Compare a direct read with a plain one, once in the process for each file system."""
        new = extents[~self._tried[extents["source"]]]
        for source, offset, nbytes in new[np.unique(new["source"], True)[1]].tolist():
            file = self._files.by_id[source]
            nbytes = min(max(nbytes, direct.LEAST_BYTES), _TRIAL_BYTES)
            trial = partial(self._try, source, min(offset, file.size - nbytes), nbytes)
            if cause := cause_of_failure(("direct", os.stat(file.name).st_dev), trial):
                self._give_up(f"Direct reads do not work here: {cause}")
                self._eligible[source] = False
            self._tried[source] = True

    def _try(self, source: int, offset: int, nbytes: int) -> None:
        assert self._verify is not None
        file = self._files.by_id[source]
        try:
            self._verify(known.in_file(file, offset, nbytes))
        except DataError as error:
            file.confirm()
            # A short read of an unchanged file is the route's fault.
            raise OSError(error) from None

    def abandon(self, error: OSError) -> None:
        """After a direct read has failed: raise, or for "auto" warn and choose no more of them."""
        if self._named:
            raise error
        self._any = False
        self._give_up(f"Direct reads stopped working: {error}")

    def _give_up(self, problem: str) -> None:
        give_up(problem, named=self._named, instead='io="pread" or io="mmap"')

    def open(self, path: str) -> direct.Handle:
        """In cuFile if it takes the file. Else kvikio uses POSIX reads, or raises if it may not."""
        if self.state.used:
            try:
                return hardware.open_in_cufile(path)
            except OSError:
                if not self._named:  # The host route is faster than kvikio's POSIX reads.
                    raise
        return hardware.open_in_kvikio(path)
