"""The remote route: which requests are made, how many at once, and walking away from them."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import framefeed as ff
from tests.generated import given, st
from tests.storage import distant
from tests.support import assert_same, load, noise, run_python

KINDS = {
    "plain": lambda store, values: store.plain(values),
    "compressed": lambda store, values: store.compressed(values),
    "own files": lambda store, values: store.compressed(values, own_files=True),
}
LARGE = noise((128, 20_000))
"""The gap that one of these frames leaves is too wide to fetch."""
quiet = pytest.mark.filterwarnings("ignore:.*requests")


@pytest.fixture
def store(monkeypatch):
    return distant.installed(monkeypatch.setitem)


@pytest.fixture(
    params=[
        pytest.param(kind, marks=[] if kind == "plain" else pytest.mark.needs("imagecodecs"))
        for kind in KINDS
    ]
)
def open_as(request, store):
    return lambda values: KINDS[request.param](store, values)


def check_epoch(loader, values):
    seen = []
    for batch in loader:
        seen += batch["frame_index"].tolist()
        assert_same(batch["frames"], values[batch["frame_index"].cpu().numpy()])
    assert sorted(seen) == list(range(len(values)))


@pytest.mark.parametrize("resident", [False, True])
def test_frames_come_out_right_on_every_device(open_as, executor, resident):
    values = noise((40, 33))
    with ff.Loader(open_as(values), 3, shuffle=True, resident=resident, **executor) as loader:
        check_epoch(loader, values)
        assert loader.stats.bytes_by_route["remote"] > 0


def test_any_choice_of_frames_comes_out_right(store, tmp_path):
    values = noise((3000, 251))
    dataset = ff.concat([store.plain(values[:2000]), store.plain(values[2000:], "far://b.npy")])
    runs = st.tuples(st.integers(0, 2999), st.integers(1, 1500), st.integers(1, 90))

    @given(st.lists(runs, min_size=1, max_size=5), st.sampled_from([None, tmp_path]))
    def check(runs, cache):
        frames = np.concatenate([np.arange(at, 3000, step)[:n] for at, n, step in runs])
        assert_same(load(dataset, frames, cache=cache)["frames"], values[frames])

    check()


def test_near_frames_share_a_request_and_far_ones_do_not(store):
    load(store.plain(noise((4000, 25))), [3000, 12, 10, 12, 3400, 19])
    assert sorted(store.requests) == [(128 + 1000, 1000), (128 + 300_000, 40_100)]


def test_a_long_read_is_cut_into_requests_that_run_at_once(store):
    dataset = store.plain(LARGE)
    store.wait_for_company(8)
    assert_same(load(dataset)["frames"], LARGE)
    assert store.fetched == LARGE.nbytes


@pytest.mark.parametrize(
    "read",
    [
        lambda dataset: load(dataset, threads=1),
        lambda dataset: load(dataset, [0], resident=True),
        lambda dataset: dataset.__getitems__(range(len(dataset))),
    ],
    ids=["feed", "resident", "items"],
)
def test_a_chunks_requests_are_in_flight_together(store, open_as, read):
    dataset = open_as(LARGE).subset(slice(0, 128, 4))
    store.wait_for_company(32)
    read(dataset)


def test_the_requests_of_several_chunks_are_in_flight_together(store, open_as):
    dataset = open_as(LARGE[:64]).subset(slice(0, 64, 4))
    with ff.Loader(dataset, 2, threads=1, device="cpu") as loader:
        store.wait_for_company(6)
        check_epoch(loader, LARGE[:64:4])


def test_statistics_stream_from_a_store(store):
    dataset = store.plain(LARGE)
    np.testing.assert_allclose(ff.statistics(dataset, "frames").mean, LARGE.mean(0, np.float64))
    assert len(store.requests) < len(LARGE) / 4


@quiet
@pytest.mark.parametrize("batch_size", [16, 50])
@pytest.mark.parametrize("frames_in_block", [None, 1])
def test_a_windows_bytes_are_fetched_once_in_few_requests(store, batch_size, frames_in_block):
    values = noise((4096, 128))
    dataset = store.compressed(values) if frames_in_block else store.plain(values)
    blocks = ff.Blocks(64, 8)
    with ff.Loader(dataset, batch_size, shuffle=blocks, device="cpu") as loader:
        check_epoch(loader, values)
        wanted = loader.stats.bytes_by_route["remote"]
    assert store.fetched < 1.04 * wanted
    assert len(store.requests) <= (65 if batch_size == 16 else 300)


@pytest.mark.parametrize("buffer_bytes", [1 << 20, 16 << 20])
def test_the_bytes_between_frames_stay_within_a_sixteenth_of_the_buffer(store, buffer_bytes):
    values, frames = noise((20_000, 64)), np.arange(0, 20_000, 40)
    batch = load(store.plain(values), frames, buffer_bytes=buffer_bytes)
    assert_same(batch["frames"], values[frames])
    assert buffer_bytes / 32 < store.fetched - values[frames].nbytes <= buffer_bytes / 16


@pytest.mark.parametrize(
    ("shuffle", "ranks"),
    [(True, 1), (True, 2), (ff.Blocks(2, 4), 1), (ff.Blocks(64, 16), 8), (ff.Blocks(64, 999), 1)],
)
def test_small_requests_get_one_warning_whose_advice_works(store, shuffle, ranks):
    dataset = store.plain(np.zeros((8192, 2500), "float32"))
    options = {"rank": 0, "world_size": ranks, "device": "cpu", "buffer_bytes": 48 << 20}
    loader = ff.Loader(dataset, 8, shuffle=shuffle, **options)
    with loader, pytest.warns(UserWarning, match="requests average") as caught:
        assert len(list(zip(range(128), loader, strict=False))) == 128
    assert [w.filename for w in caught] == [__file__]
    advised = eval(re.search(r"ff.Blocks\(.*?\)", str(caught[0].message))[0])
    with ff.Loader(dataset, 8, shuffle=advised, **options) as loader:
        store.requests.clear()
        assert sum(1 for _ in loader) == len(loader)
    assert store.fetched / len(store.requests) > 500_000
    assert store.fetched < 1.04 * 8192 * 10_000 / ranks


@pytest.mark.filterwarnings("error")
def test_files_too_small_for_large_requests_get_no_warning(store):
    values = noise((300, 3))
    dataset = ff.concat([store.plain(row[None], f"far://{i}.npy") for i, row in enumerate(values)])
    check_epoch(ff.Loader(dataset, 8, shuffle=True, device="cpu"), values)


def test_a_failed_request_is_raised_and_the_feed_goes_on(store, open_as):
    def refuse():
        raise TimeoutError("no answer")

    with ff.Feed(open_as(LARGE[:8]), device="cpu") as feed:
        store.gate = refuse
        feed.prefetch_fused_batches([[0, 4]])
        with pytest.raises(TimeoutError, match="no answer"):
            next(feed.get_fused_batches())
        store.gate = lambda: None
        assert_same(feed.load_batches([[0, 4]])[0]["frames"], LARGE[[0, 4]])


def test_close_does_not_wait_for_a_stalled_request(store, open_as, executor):
    loader = ff.Loader(open_as(LARGE[:8]), 2, **executor)
    begun, freed = store.stall()
    with ThreadPoolExecutor() as pool:
        try:
            consumer = pool.submit(list, loader)
            assert begun.wait(100)
            pool.submit(loader.close).result(20)
            with pytest.raises(RuntimeError, match="closed"):
                consumer.result(20)
        finally:
            freed.set()


def test_a_request_that_outlives_its_chunk_spoils_no_later_one(store):
    """One request fails the chunk. The other writes its bytes while the next chunk is read."""
    dataset, read = store.plain(LARGE[:16]), store.read
    begun, late, landed = threading.Event(), threading.Event(), threading.Event()

    def ordered(file, offset, memory):
        frame = (offset - 128) // LARGE[0].nbytes
        if frame == 0:
            assert begun.wait(20)
            raise OSError("reset")
        if frame == 4:
            begun.set()
            assert late.wait(20)
        read(file, offset, memory)
        if frame == 4:
            landed.set()
        if frame == 12:
            late.set()
            assert landed.wait(20)

    store.read = ordered
    with ff.Feed(dataset, device="cpu") as feed:
        with pytest.raises(OSError, match="reset"):
            feed.load_batches([[0, 4]])
        assert_same(feed.load_batches([[8, 12]])[0]["frames"], LARGE[[8, 12]])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "compressed"])
def test_ctrl_c_and_exit_do_not_wait_for_stalled_requests(kind):
    done = run_python(
        f"""
        import os, signal, threading, numpy as np, framefeed as ff
        from tests.storage import distant

        store = distant.installed()
        dataset = store.{kind}(np.ones((64, 100_000), "float32"))
        dataset[0]
        loader, feed = ff.Loader(dataset, 2, device="cpu"), ff.Feed(dataset, device="cpu")
        for read in (
            lambda: dataset[3],
            lambda: feed.load_batches([range(64)]),
            lambda: ff.Feed(dataset, device="cpu", resident=True),
            lambda: list(loader),  # Last, since its chunks go on making requests.
        ):
            begun, _ = store.stall()
            press = lambda: (begun.wait(), os.kill(os.getpid(), signal.SIGINT))
            try:
                threading.Thread(target=press).start()
                read()
            except KeyboardInterrupt:
                print("stopped")
        feed.prefetch_fused_batches([[1]])
        """,
        timeout=120,
    )
    assert done.stdout.split() == ["stopped"] * 4


@pytest.mark.parametrize(("seconds", "gap"), [(0.01, 0.0085), (60, 0.02)], ids=["usual", "stalled"])
def test_large_downloads_start_apart_only_if_they_overlap(monkeypatch, seconds, gap):
    now, pauses, both = [0.0], [], threading.Barrier(2)

    def pause(asked):
        pauses.append(asked)
        if len(pauses) == 1:
            now[0] += seconds  # The first download takes this long.
        elif len(pauses) <= 3:
            both.wait(20)

    monkeypatch.setattr("framefeed.routes.remote.pause", pause)
    monkeypatch.setattr("framefeed.routes.remote.time", SimpleNamespace(monotonic=lambda: now[0]))
    with ff.Feed(distant.installed(monkeypatch.setitem).plain(LARGE), device="cpu") as feed:
        feed.load_batches([range(128)])
        feed.prefetch_fused_batches([range(64)])
        feed.prefetch_fused_batches([range(64, 128)])
        batches = [*feed.get_fused_batches(), *feed.get_fused_batches()]
        feed.load_batches([range(128)])
        feed.load_batches([[0]])
    assert sorted(pauses) == pytest.approx([0, 0, 0, gap])
    assert np.array_equal(np.concatenate([batch["frames"] for batch in batches]), LARGE)
