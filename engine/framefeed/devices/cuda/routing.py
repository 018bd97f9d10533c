"""Which extents go straight to the GPU, and which through pinned host memory."""

import numpy as np

from framefeed.base.dtypes import Ints
from framefeed.base.optional import installed
from framefeed.devices.cuda import device as hardware
from framefeed.jit.records import Records
from framefeed.read import direct, gds
from framefeed.read.files import Files


def cufile_state() -> gds.CuFileState:
    """kvikio's state; that of POSIX reads if it is missing or cannot start cuFile."""
    try:
        if installed("kvikio") and direct.usable_here():
            return hardware.cufile_state()
    except (ImportError, RuntimeError, OSError) as error:
        return gds.CuFileState(used=False, error=str(error))
    return gds.CuFileState(used=False)


class Routing:
    """`io="direct"` takes any file; `io="auto"` those that GDS can serve, from larger sizes."""

    def __init__(self, files: Files, sources: int, io: str) -> None:
        self._least_bytes = direct.LEAST_BYTES if io == "direct" else direct.AUTO_BYTES
        # Asking starts cuFile, which is slow and takes device memory.
        wanted = io in ("auto", "direct") and files.sizes.max() >= self._least_bytes
        self._state = cufile_state() if wanted else gds.CuFileState(used=False)
        self._eligible = np.zeros(sources, np.bool_)
        if io == "direct":
            self._eligible[list(files.by_id)] = True
        elif self._state.driver:
            mounted = gds.mounts()
            for source, file in files.by_id.items():
                if file.size >= self._least_bytes:
                    self._eligible[source] = gds.is_capable(gds.file_system(file.name, mounted))
        self._any = bool(self._eligible.any())

    def direct(self, extents: Records, fields: int) -> Ints:
        """The positions of the extents to read directly."""
        if not self._any:
            return np.empty(0, np.int64)
        eligible = self._eligible[extents["source"]] & (extents["nbytes"] > 0)
        return direct.choose_direct(extents, eligible.reshape(fields, -1), self._least_bytes)

    def shown_by(self, largest: int) -> str:
        """What it says about GDS that a direct read of `largest` bytes succeeded."""
        reached_cufile = largest >= self._state.threshold
        return self._state.label if reached_cufile else gds.POSIX
