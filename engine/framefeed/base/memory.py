"""How much host memory this process can still have."""

import os
import re
from pathlib import Path

_CONTROL_GROUPS = (
    ("", Path("/sys/fs/cgroup"), "memory.max", "anon"),
    ("memory", Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "total_rss"),
)


def available_bytes() -> int:
    """Free and reclaimable memory, within the limits of this process's control groups."""
    found = re.search(r"MemAvailable:\s+(\d+)", _read(Path("/proc/meminfo")))
    if found is None:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = int(found[1]) * 1024
    # Containers and batch schedulers set their limits here.
    groups = _read(Path("/proc/self/cgroup"))
    for controller, mount, limit_file, counter in _CONTROL_GROUPS:
        own = re.search(rf"^\d+:{controller}:/(.*)$", groups, re.MULTILINE)
        path = Path(own[1] if own else "")
        for group in (mount / part for part in (path, *path.parents)):
            limit = _read(group / limit_file).strip()
            used = re.search(rf"^{counter} (\d+)", _read(group / "memory.stat"), re.MULTILINE)
            if limit.isdecimal() and used:
                available = min(available, int(limit) - int(used[1]))
    return available


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
