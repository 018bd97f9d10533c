"""Whether file bytes really reach the GPU by GPUDirect Storage.

kvikio falls back to POSIX reads silently, and so does cuFile beneath it. A read proves GDS only
if both fallbacks are off.
"""

from typing import NamedTuple

from framefeed.read.mounts import file_system as file_system
from framefeed.read.mounts import mounts as mounts

POSIX, UNVERIFIED, VERIFIED = "POSIX", "cuFile (unverified)", "GDS (verified)"

# Local file systems with GDS support, and the types that vendors' GDS-enabled clients mount as.
_CAPABLE = frozenset(
    {"ext4", "xfs", "nfs", "nfs4", "lustre", "wekafs", "gpfs", "beegfs", "scatefs"}
)


class CuFileState(NamedTuple):
    used: bool
    """kvikio hands large reads to cuFile."""
    forced: bool = False
    """kvikio raises rather than fall back to POSIX reads for a file."""
    driver: bool = False
    """cuFile found the kernel's GDS support."""
    may_fall_back: bool = True
    """cuFile may use POSIX reads itself."""
    threshold: int = 0
    """kvikio keeps smaller reads from cuFile."""
    threads: int = 1
    """How many reads kvikio has in flight."""
    error: str = ""
    """Why kvikio or cuFile did not start."""

    @property
    def label(self) -> str:
        """What a read that succeeds in this state has shown."""
        if not self.used:
            return POSIX
        return VERIFIED if self.forced and not self.may_fall_back else UNVERIFIED


def is_capable(file_system_type: str) -> bool:
    return file_system_type in _CAPABLE
