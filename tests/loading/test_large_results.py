"""Batch transforms whose results are far larger than the batches that they are given."""

import itertools
import threading
import time

import numpy as np
import pytest
import torch

import framefeed as ff

DATA = ff.open_frames(np.arange(600.0)[:, None])
OPTIONS = {"device": "cpu", "threads": 2}


def swollen(batch):
    return batch["frame_index"].tolist(), torch.empty(5 << 20, dtype=torch.uint8)


@pytest.mark.parametrize("shuffle", [True, ff.Blocks(50, 6)], ids=str)
def test_only_a_few_are_made_ahead_and_on_the_loaders_threads(shuffle):
    callers = []

    def noted(batch):
        callers.append(threading.current_thread())
        return swollen(batch)

    order = [batch["frame_index"].tolist() for batch in ff.Loader(DATA, 2, shuffle=shuffle)]
    with ff.Loader(DATA, 2, shuffle=shuffle, batch_transforms=[noted], **OPTIONS) as loader:
        for taken, (indices, _) in enumerate(loader, 1):
            assert indices == order[taken - 1] and len(callers) <= taken + 9
    assert taken == 300 and threading.current_thread() not in callers


def test_an_error_late_in_a_chunk_comes_at_its_batch_and_waiting_for_it_is_counted():
    def fussy(batch):
        if batch["frame_index"][0] == 7:
            time.sleep(0.2)
            raise KeyError("planted")
        return swollen(batch)

    with ff.Feed(DATA, batch_transforms=[fussy], **OPTIONS) as feed:
        feed.prefetch_fused_batches([[index] for index in range(20)])
        batches = feed.get_fused_batches()
        assert [indices for indices, _ in itertools.islice(batches, 7)] == [[n] for n in range(7)]
        waited = feed.stats.wait_seconds
        with pytest.raises(KeyError, match="planted"):
            next(batches)
        assert feed.stats.wait_seconds > waited


def in_place(batch):
    batch["frames"] += 1000
    return int(batch["frames"]), swollen(batch)


def test_a_batch_is_transformed_once_where_no_more_threads_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    def held_up(batch):
        time.sleep(0.002)  # The only thread is then busy, and the pool tries for another.
        return in_place(batch)

    with ff.Feed(DATA, batch_transforms=[held_up], device="cpu", threads=8) as feed:
        feed.prefetch_fused_batches([[index] for index in range(20)])
        monkeypatch.setattr(threading.Thread, "start", refuse)
        assert [value for value, _ in feed.get_fused_batches()] == list(range(1000, 1020))
