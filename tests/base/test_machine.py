"""The share of the machine that launchers, Slurm and control groups leave to a process."""

import os

import numpy as np
import pytest

import framefeed as ff
from framefeed.base import machine

STEP = {"SLURM_STEP_NUM_TASKS": "7", "SLURM_STEP_TASKS_PER_NODE": "2(x3),1", "SLURM_LOCALID": "1"}


@pytest.fixture
def node(monkeypatch):
    """Sets variables on a node of 64 cores, of which this process may use `allowed`."""

    def prepare(variables, allowed=64, quota=64):
        monkeypatch.setattr(os, "environ", variables)
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed))
        monkeypatch.setattr(machine, "cpu_quota", lambda: quota)

    return prepare


@pytest.mark.parametrize(
    ("variables", "allowed", "quota", "threads"),
    [
        ({}, 64, 64, 16),
        ({}, 64, 3, 3),
        ({"LOCAL_WORLD_SIZE": "8"}, 64, 64, 8),
        ({"LOCAL_WORLD_SIZE": "8"}, 64, 16, 2),
        ({**STEP, "SLURM_NODEID": "2", "SLURM_CPUS_ON_NODE": "12"}, 12, 64, 6),
        ({**STEP, "SLURM_NODEID": "2", "SLURM_CPUS_ON_NODE": "12"}, 6, 64, 6),
        ({**STEP, "SLURM_NODEID": "3", "SLURM_CPUS_ON_NODE": "12"}, 12, 64, 12),
        ({**STEP, "LOCAL_WORLD_SIZE": "4", "SLURM_CPUS_ON_NODE": "12"}, 12, 64, 3),
        ({"SLURM_NTASKS": "8", "SLURM_TASKS_PER_NODE": "8"}, 12, 64, 12),
    ],
)
def test_threads_are_this_ranks_part_of_the_cores(node, variables, allowed, quota, threads):
    node(variables, allowed, quota)
    assert machine.default_threads() == threads


@pytest.mark.parametrize(
    ("variables", "rank"),
    [({}, 0), (STEP, 1), ({**STEP, "LOCAL_RANK": "0"}, 0), ({"SLURM_LOCALID": "3"}, 0)],
)
def test_the_local_rank_is_torchs_and_else_that_of_an_srun_task(node, variables, rank):
    node(variables)
    assert machine.local_rank() == rank


def test_slurm_does_not_shard_the_data(monkeypatch):
    for name, value in {**STEP, "SLURM_PROCID": "3", "SLURM_NTASKS": "7"}.items():
        monkeypatch.setenv(name, value)
    assert len(ff.Loader(ff.open_frames(np.zeros(70)), device="cpu")) == 70


def _root(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
    return folder


def test_the_quota_is_the_least_of_a_group_and_its_parents(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/box",
        "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/cpu.max": "250000 100000",
        "sys/fs/cgroup/cpu.max": "800000 100000",
    }
    assert machine.cpu_quota(_root(tmp_path, files)) == 3


def test_the_quota_of_the_first_version_of_control_groups_counts_too(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpuset:/other\n4:cpu,cpuacct:/box",
        "sys/fs/cgroup/cpu/box/cpu.cfs_quota_us": "50000",
        "sys/fs/cgroup/cpu/box/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
    }
    assert machine.cpu_quota(_root(tmp_path, files)) == 1


def test_available_memory_is_within_the_groups_limit(tmp_path):
    files = {
        "proc/meminfo": "MemAvailable:  1000 kB",
        "proc/self/cgroup": "0::/box",
        "sys/fs/cgroup/box/memory.max": "5000",
        "sys/fs/cgroup/box/memory.stat": "anon 1200",
    }
    assert machine.available_bytes(_root(tmp_path, files)) == 3800
