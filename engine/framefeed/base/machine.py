"""This process's share of the machine, as launchers, schedulers and containers set it."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_MOST_THREADS = 16  # Memory bandwidth is spent by then.


def local_rank() -> int:
    """This process's number among the ranks on its node, from torch's variables or Slurm's."""
    return int(os.environ.get("LOCAL_RANK") or _slurm("LOCALID") or 0)


def default_threads() -> int:
    """This process's part of the cores that it may use."""
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    if (ranks := os.environ.get("LOCAL_WORLD_SIZE", "")).isdecimal():
        share = min(allowed, cpu_quota()) // max(int(ranks), 1)
    else:
        # Slurm may have bound each task to cores of its own, or all tasks to the job's cores.
        given = _slurm("CPUS_ON_NODE")
        node = min(int(given) if given.isdecimal() else cores, cpu_quota())
        share = min(allowed, node // _slurm_tasks_here())
    return max(1, min(share, _MOST_THREADS))


def _slurm(name: str) -> str:
    """A variable of srun's. A lone process under sbatch has some too, which count other tasks."""
    return os.environ.get(f"SLURM_{name}", "") if "SLURM_STEP_NUM_TASKS" in os.environ else ""


def _slurm_tasks_here() -> int:
    """From a list like `2(x3),1`: two tasks on each of three nodes, then one."""
    node = int(_slurm("NODEID") or 0)
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", _slurm("STEP_TASKS_PER_NODE")):
        if (node := node - int(nodes or 1)) < 0:
            return max(int(tasks), 1)
    return 1


def cpu_quota(root: Path = Path("/")) -> int:
    """How many cores' time the control groups allow. A group that spends more is stalled."""
    limits = [_read(group / "cpu.max").split() for group in _groups(root, "")]
    for group in _groups(root, "cpu"):
        limits.append([_read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")])
    shares = (int(pair[0]) / int(pair[1]) for pair in limits if pair and pair[0].isdecimal())
    return min(map(math.ceil, shares), default=1 << 30)


def available_bytes(root: Path = Path("/")) -> int:
    """Free and reclaimable memory, within the limits of the control groups."""
    found = re.search(r"MemAvailable:\s+(\d+)", _read(root / "proc/meminfo"))
    if found is None:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = int(found[1]) * 1024
    for controller, limit_file, counter in (
        ("", "memory.max", "anon"),
        ("memory", "memory.limit_in_bytes", "total_rss"),
    ):
        for group in _groups(root, controller):
            limit = _read(group / limit_file)
            used = re.search(rf"^{counter} (\d+)", _read(group / "memory.stat"), re.MULTILINE)
            if limit.isdecimal() and used:
                available = min(available, int(limit) - int(used[1]))
    return available


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's control group and its parents. Version 2's controller is ""."""
    rows = (line.split(":", 2) for line in _read(root / "proc/self/cgroup").splitlines())
    own = Path(next((path[1:] for _, names, path in rows if controller in names.split(",")), ""))
    return (root / "sys/fs/cgroup" / controller / part for part in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
