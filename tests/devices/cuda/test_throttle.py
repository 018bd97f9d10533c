"""Device memory stays bounded when the host queues steps faster than the card runs them."""

import itertools
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import framefeed as ff
from framefeed.dali import Pipeline
from tests.support import assert_same, noise

BUFFER = 1 << 20
ON_GPU = {"device": "cuda", "backend": "native", "buffer_bytes": BUFFER}
FRAMES = noise((300, 64, 128))  # Each is a thirty-second of the buffer.
STEPS = [[index] for index in range(len(FRAMES))]


class Training:
    """A consumer whose kernels the card runs `lead` steps after they were queued."""

    def __init__(self, gpu, lead):
        self._gpu, self._lead, self._queued = gpu, lead, deque()
        self.peak = 0
        """The most bytes that the allocator could not have reused."""
        gpu.fail["empty"] = self.measure

    def measure(self):
        with self._gpu.lock:
            live = self._gpu.allocated()
            held = live + sum(block.nbytes for block, _ in self._gpu._waiting)
            self.peak = max(self.peak, held)

    def step(self, stream=None):
        self.measure()
        stream = stream or self._gpu.current()
        stream.enqueue(lambda: None)
        self._queued.append((stream, stream.queued))
        if len(self._queued) > self._lead:
            stream, mark = self._queued.popleft()
            stream.synchronize(mark)

    def run(self, batches, stream=None):
        for _ in batches:
            self.step(stream)


def loader_of(batch_size=1, **options):
    return ff.Loader(ff.open_frames(FRAMES), batch_size, **ON_GPU, **options)


def feed_of(**options):
    return ff.Feed(ff.open_frames(FRAMES), **ON_GPU, **options)


def prefetched(feed, size, stream=None):
    """The chunks of `size` steps, with the queue kept full."""
    for first in range(0, len(STEPS), size):
        feed.prefetch_fused_batches(STEPS[first : first + size], stream)
        if feed.prefetch_count == 2:
            yield feed.get_fused_batches()
    yield feed.get_fused_batches()


def epochs(gpu, training):
    with loader_of(4) as loader:
        training.run(itertools.chain(loader, loader, loader))


def widened_frames(gpu, training):
    """A chunk is nearly all batches, and hardly any stored bytes."""
    dataset = ff.open_frames(np.zeros((300, 64, 64), np.uint8))
    with ff.Loader(dataset.transform("frames", ff.Cast("float64")), **ON_GPU) as loader:
        training.run(loader)


def early_exits(gpu, training):
    with loader_of(2, threads=3) as loader:
        for _ in range(150):
            training.run(itertools.islice(loader, 1))


def changing_streams(gpu, training):
    streams = [gpu.stream() for _ in range(3)]
    with loader_of() as loader:
        batches = iter(loader)
        for _, stream in zip(STEPS, itertools.cycle(streams)):
            with gpu.on(stream):
                next(batches)
                training.step()


def prefetching_feed(gpu, training):
    with feed_of() as feed:
        for chunk in prefetched(feed, 4):
            training.run(list(chunk))


def prefetching_for_a_named_stream(gpu, training):
    stream = gpu.stream()
    with feed_of() as feed:
        for chunk in prefetched(feed, 4, stream):
            training.run(chunk, stream)


def loading_at_once(gpu, training):
    stream = gpu.stream()
    with feed_of() as feed:
        for first in range(0, len(STEPS), 4):
            training.run(feed.load_batches(STEPS[first : first + 4], stream), stream)


def swollen(gpu, nbytes, finish=lambda made: made):
    """A loader whose chunks are tiny, and whose transform makes `nbytes(step)` of each batch."""

    def swell(batch):
        return finish(gpu.allocate((nbytes(next(steps)),), torch.uint8))

    steps, dataset = itertools.count(), ff.open_frames(np.zeros((600, 1)))
    return ff.Loader(dataset, batch_transforms=[swell], **ON_GPU)


def large_results(gpu, training):
    with swollen(gpu, lambda _: BUFFER // 16) as loader:
        training.run(loader)


def suddenly_large_results(gpu, training):
    with swollen(gpu, lambda step: 8 if step < 300 else BUFFER // 16) as loader:
        training.run(loader)


def small_views_of_large_results(gpu, training):
    with swollen(gpu, lambda _: BUFFER // 16, lambda made: made[:1]) as loader:
        training.run(loader)


def dali_pipeline(gpu, training):
    with Pipeline(loader_of(), lambda x: {"y": x["frames"] + 1}) as pipeline, gpu.on(gpu.stream()):
        training.run(pipeline)


def dali_pipeline_with_large_outputs(gpu, training):
    from nvidia.dali import fn, types

    def widened(fields):
        return {"y": fn.cast(fields["frames"], dtype=types.FLOAT64)}

    loader = ff.Loader(ff.open_frames(np.zeros((300, 64, 128), np.uint8)), **ON_GPU)
    with Pipeline(loader, widened) as pipeline, gpu.on(gpu.stream()):
        training.run(pipeline)


def stays_within_twice_the_buffer(gpu, consumer, lead):
    """Assert the bound on device memory, with the host `lead` steps ahead of the GPU."""
    training = Training(gpu, lead)
    consumer(gpu, training)
    assert 0 < training.peak <= 2 * BUFFER


@pytest.mark.slow
@pytest.mark.parametrize("lead", [0, 16, 128, 10_000])
@pytest.mark.parametrize(
    "consumer",
    [
        epochs,
        widened_frames,
        early_exits,
        changing_streams,
        prefetching_feed,
        prefetching_for_a_named_stream,
        loading_at_once,
        large_results,
        suddenly_large_results,
        small_views_of_large_results,
        pytest.param(dali_pipeline, marks=pytest.mark.extras),
        pytest.param(dali_pipeline_with_large_outputs, marks=pytest.mark.extras),
    ],
)
def test_memory_that_cannot_be_reused_stays_within_twice_the_buffer(simulated, consumer, lead):
    stays_within_twice_the_buffer(simulated, consumer, lead)


@pytest.mark.parametrize("consumer", [epochs, prefetching_feed, loading_at_once, large_results])
def test_the_consumers_thread_never_waits_for_its_stream(simulated, consumer):
    waiters = set()
    simulated.fail["wait_for"] = lambda: waiters.add(threading.current_thread())
    consumer(simulated, Training(simulated, lead=10_000))
    assert waiters and threading.current_thread() not in waiters


@pytest.mark.parametrize("transforms", [[], [dict]], ids=["plain", "transformed"])
def test_the_last_step_stays_queued_even_if_it_is_larger_than_the_buffer(simulated, transforms):
    stream = simulated.default_stream
    with feed_of(batch_transforms=transforms) as feed:
        for step in range(6):
            feed.load_batches(STEPS[:40])
            assert len(stream.work) == min(step, 1)
            stream.enqueue(lambda: None)


def test_small_batches_cause_no_wait(simulated):
    with feed_of() as feed:
        for _ in range(7):
            feed.load_batches(STEPS[:1])
            simulated.default_stream.enqueue(lambda: None)
    assert simulated.default_stream.done == 0


def test_a_stream_that_is_being_captured_is_not_waited_for(simulated):
    stream = simulated.stream()
    stream.capturing = True
    with loader_of(4) as loader, simulated.on(stream):
        Training(simulated, lead=10_000).run(loader)
    assert (stream.queued, stream.done) == (len(loader), 0)


def test_chunks_that_are_never_taken_hold_nothing_up(simulated):
    with feed_of() as feed:
        for _ in range(20):
            feed.prefetch_fused_batches(STEPS[:8])
            simulated.default_stream.enqueue(lambda: None)
            feed.cancel_prefetch()
        assert_same(feed.load_batches([[5]])[0]["frames"].cpu(), FRAMES[5:6])
    assert simulated.default_stream.done == 0


def test_closing_does_not_wait_for_a_stream_that_is_stuck(simulated):
    """As one is behind a collective operation that another rank never joins."""
    stuck, freed = threading.Event(), threading.Event()
    simulated.fail["wait_for"] = lambda: (stuck.set(), freed.wait())
    loader = loader_of(4)
    with ThreadPoolExecutor(2) as pool:
        try:
            consuming = pool.submit(Training(simulated, lead=10_000).run, loader)
            assert stuck.wait(30)
            pool.submit(loader.close).result(30)
            with pytest.raises(RuntimeError, match="has been closed"):
                consuming.result(30)
        finally:
            freed.set()


def test_an_error_of_the_consumers_stream_reaches_the_consumer(simulated):
    def fail():
        raise RuntimeError("device-side assert triggered")

    simulated.fail["wait_for"] = fail
    with pytest.raises(RuntimeError, match="device-side assert"):
        epochs(simulated, Training(simulated, lead=10_000))
