"""Stream ordering on the simulated device, and proof that the simulation notices a missing wait."""

import ctypes
import importlib
import inspect
import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import framefeed as ff
from framefeed.dali import Pipeline
from framefeed.devices.cuda import device as hardware
from framefeed.devices.cuda import neighbors
from framefeed.devices.neighbors import Structures
from tests.datasets.atoms.structures import (
    Frame,
    assert_lists,
    crystal,
    dataset_of,
    every_pair,
    rows_in,
)
from tests.devices.cuda import test_throttle as ahead
from tests.formats.bitshuffled import read_block, replace_block, write_bitshuffled
from tests.support import assert_same, load, noise, saved, write_system

FRAMES = noise((48, 40, 130))  # Over 16 KiB each, so that io="direct" reads them directly.


def scan(tmp_path):
    return ff.open_frames(saved(tmp_path / "scan.npy", FRAMES))


def loader_of(tmp_path, **options):
    options = {"device": "cuda", "backend": "native", "buffer_bytes": 1 << 20, **options}
    return ff.Loader(scan(tmp_path), 4, shuffle=True, **options)


def batches_are_complete(gpu, tmp_path):
    with ff.Feed(scan(tmp_path), device="cuda", backend="native") as feed:
        (batch,) = feed.load_batches([[7, 2]])
        assert_same(batch["frames"], FRAMES[[7, 2]])
        assert batch["frame_index"].tolist() == [7, 2]


def slow_consumer(gpu, tmp_path, **options):
    """Its kernels run only after two epochs, long after it dropped the batches."""
    stream = gpu.stream()
    with loader_of(tmp_path, **options) as loader, gpu.on(stream):
        reads = [
            (batch["frame_index"].tolist(), gpu.read_later(batch["frames"]))
            for batch in itertools.chain(loader, loader)
        ]
    stream.synchronize()
    for indices, frames in reads:
        assert_same(frames, FRAMES[indices])


def consumer_on_a_named_stream(gpu, tmp_path):
    stream, reads = gpu.stream(), []
    with ff.Feed(scan(tmp_path), device="cuda", backend="native") as feed:
        for index in range(4):
            (batch,) = feed.load_batches([[index]], stream)
            with gpu.on(stream):
                reads.append(gpu.read_later(batch.pop("frames")))
    stream.synchronize()
    assert_same(torch.cat(reads), FRAMES[:4])


def direct_reads(gpu, tmp_path):
    with ff.Feed(scan(tmp_path), device="cuda", backend="native", io="direct") as feed:
        for count in (2, 4, 8, 16, 32):  # Each needs a new landing buffer.
            assert_same(feed.load_batches([range(count)])[0]["frames"], FRAMES[:count])
        assert feed.stats.bytes_by_route.keys() == {"direct"}


def through_dali(gpu, tmp_path):
    with ff.Feed(scan(tmp_path), device="cuda", backend="dali") as feed:
        for first in range(6):
            assert_same(feed.load_batches([[first, 9]])[0]["frames"], FRAMES[[first, 9]])


def bad_atom_type(gpu, tmp_path):
    write_system(tmp_path / "s", [0, 0], frames=[2], type_map=["H", "O"])
    saved(tmp_path / "s/set.000/real_atom_types.npy", np.array([[0, 1], [1, 7]]))
    with ff.Feed(ff.open_deepmd(tmp_path / "s"), device="cuda", backend="native") as feed:
        try:
            feed.load_batches([[0, 1]])
        except ff.DataError:
            return
    raise AssertionError("a bad atom type was handed over")


def damaged_block(gpu, tmp_path):
    """Only the kernel can tell that the last piece is cut short."""
    write_bitshuffled(path := tmp_path / "a.h5", FRAMES[:2])
    replace_block(path, 1, read_block(path, 1)[:-9])
    try:
        load(ff.open_frames(path), device="cuda", backend="native")
    except ff.DataError:
        return
    raise AssertionError("a damaged block was handed over")


def constants_are_in_place(gpu, tmp_path):
    """Lanes do not wait for the stream that uploads them. A kernel would follow poisoned
    pointers."""
    with ff.Feed(scan(tmp_path), device="cuda", backend="native"):
        assert gpu.pending() == 0


def consumer_that_changes_streams(gpu, tmp_path):
    """Each batch of a chunk is taken on another stream, of which only the first catches up."""
    streams, reads = [gpu.stream(), gpu.stream()], []
    with ff.Feed(scan(tmp_path), device="cuda", backend="native") as feed:
        feed.prefetch_fused_batches([[0], [1]])
        batches = feed.get_fused_batches()
        for stream in streams:
            with gpu.on(stream):
                reads.append(gpu.read_later(next(batches)["frames"]))
        del batches
        streams[0].synchronize()
        for _ in range(4):
            feed.load_batches([[8], [9]])
    streams[1].synchronize()
    assert_same(torch.cat(reads), FRAMES[:2])


def graph_outputs(gpu, tmp_path):
    """The consumer's kernels twice run before the pipeline's, and at the end after all of them."""
    stream, reads = gpu.stream(), []
    loader = loader_of(tmp_path, buffer_bytes=None)  # So that the throttle makes no kernel run.
    with Pipeline(loader, lambda x: {"y": x["frames"] + 1}) as pipe, gpu.on(stream):
        for batch in pipe:
            reads.append((batch["frame_index"].tolist(), gpu.read_later(batch.pop("y"))))
            if len(reads) in (4, 8):
                stream.synchronize()
        for each in filter(lambda each: each.eager, gpu.streams):
            each.synchronize()
    stream.synchronize()
    for indices, frames in reads:
        assert_same(frames, FRAMES[indices] + 1)


def transformed(gpu, tmp_path):
    """A transform queues a copy into new memory, and hides it in an object."""

    def copied(batch):
        source, made = batch["frames"].data_ptr(), gpu.allocate((4, 40, 130), torch.float32)
        target = made.data_ptr()
        gpu.current().enqueue(lambda: ctypes.memmove(target, source, FRAMES[:4].nbytes))
        return SimpleNamespace(indices=batch["frame_index"].tolist(), parts=[{"copy": made}])

    stream, reads = gpu.stream(), []
    # Under a small buffer, the throttle might let each read happen before its memory is reused.
    loader = loader_of(tmp_path, batch_transforms=[copied], buffer_bytes=None)
    with loader, gpu.on(stream):
        for graph in itertools.chain(loader, loader):
            assert_same(graph.parts[0]["copy"], FRAMES[graph.indices])
            reads.append((graph.indices, gpu.read_later(graph.parts[0]["copy"])))
    stream.synchronize()
    for indices, frames in reads:
        assert_same(frames, FRAMES[indices])


def pairs_are_counted(gpu, tmp_path):
    device, frame = hardware.Device(0), crystal(9, 4)
    find = neighbors.CudaNeighbors(3.0, None, device, stream := device.new_stream())
    given = frame.positions, np.array([0, 9]), frame.cell, np.ones(3, bool)
    structures = Structures(*(torch.from_numpy(array).cuda() for array in given))
    with device.using(stream):
        assert find.count([structures] * 2).edges == [len(every_pair(frame, 3))] * 2


def neighbours_outside_a_loader(gpu, tmp_path):
    """The caller's stream fills the positions, and reads the list long after dropping it."""
    device, stream, reads = hardware.Device(0), gpu.stream(), []
    find = neighbors.CudaNeighbors(3.0, None, device, own := device.new_stream())
    frames = [Frame(crystal(9, 1, seed).positions) for seed in range(4)]
    inputs = []  # Without its ordering, a kernel would read them after they were freed.
    with gpu.on(stream):
        for frame in frames:
            given = torch.from_numpy(frame.positions)
            positions, bounds = gpu.read_later(given), torch.tensor([0, 9])
            inputs.append((positions, bounds))
            positions.copy_(100 * given)  # Until the stream gets to it, there is no pair.
            edges = find.from_current_stream(Structures(positions, bounds))
            reads.append({key: gpu.read_later(t) for key, t in edges._asdict().items()})
            del edges
            with device.using(own):
                device.empty((2, 72), torch.int64)
                if len(reads) == 1:
                    gpu.current().synchronize()
            stream.synchronize()
    for batch, frame in zip(reads, frames, strict=True):
        assert_lists(rows_in(batch, [0, 9]), [every_pair(frame, 3)])


def known_frame_is_listed(gpu, tmp_path):
    neighbors.verify_search(hardware.Device(0))


def host_far_ahead(gpu, tmp_path):
    ahead.stays_within_twice_the_buffer(gpu, ahead.epochs, lead=128)


def host_far_ahead_on_a_named_stream(gpu, tmp_path):
    ahead.stays_within_twice_the_buffer(gpu, ahead.loading_at_once, lead=128)


def host_far_ahead_with_large_results(gpu, tmp_path):
    ahead.stays_within_twice_the_buffer(gpu, ahead.large_results, lead=128)


def host_far_ahead_of_a_graph(gpu, tmp_path):
    ahead.stays_within_twice_the_buffer(gpu, ahead.dali_pipeline_with_large_outputs, lead=128)


# Each row: a module, a class or function in it, a line that orders work, what replaces it, and a
# scenario.
ORDERINGS = [
    (
        "devices.cuda.executor",
        "CudaExecutor",
        "device.wait(stream)",
        "pass",
        constants_are_in_place,
    ),
    (
        "devices.cuda.executor",
        "CudaExecutor",
        "self._device.wait(lane.stream)\n        lane.dali_outputs",
        "lane.dali_outputs",
        batches_are_complete,
    ),
    (
        "devices.cuda.executor",
        "CudaExecutor",
        "8)\n            self._device.wait(lane.stream)",
        "8)",
        bad_atom_type,
    ),
    (
        "devices.cuda.executor",
        "CudaExecutor",
        "self._device.record_stream(slabs, current)",
        "pass",
        slow_consumer,
    ),
    (
        "devices.cuda.executor",
        "CudaExecutor",
        "not in recorded:",
        "and not recorded:",
        consumer_that_changes_streams,
    ),
    (
        "devices.cuda.executor",
        "CudaExecutor",
        "self._device.record_stream(slabs, stream)",
        "pass",
        consumer_on_a_named_stream,
    ),
    ("devices.cuda.lane", "Lane", "self._device.wait(self.stream)", "pass", direct_reads),
    ("devices.cuda.lane", "Lane", "self.dali_outputs[purpose] = owner", "pass", through_dali),
    (
        "devices.cuda.decoding",
        "ChunkDecoding",
        "self._kernels.device.wait(self._lane.stream)",
        "pass",
        damaged_block,
    ),
    (
        "dali",
        "Pipeline",
        "self._gpu.record_stream(outputs.values(), self._gpu.current_stream())",
        "pass",
        graph_outputs,
    ),
    ("loading.transforms", "TransformRunner", "self._gpu.wait(self._stream)", "pass", transformed),
    (
        "loading.transforms",
        "TransformRunner",
        "gpu.record_stream(tensors, user)",
        "pass",
        transformed,
    ),
    *(
        ("devices.cuda.neighbors", owner, line, "pass", scenario)
        for owner, line, scenario in [
            ("CudaNeighbors", "self._device.wait(self._stream)", pairs_are_counted),
            (
                "CudaNeighbors",
                "self._device.wait_for_current(self._stream)",
                neighbours_outside_a_loader,
            ),
            (
                "CudaNeighbors",
                "self._device.make_current_wait(self._stream)",
                neighbours_outside_a_loader,
            ),
            (
                "CudaNeighbors",
                "self._device.record_stream(edges, self._device.current_stream())",
                neighbours_outside_a_loader,
            ),
            ("verify_search", "device.wait(stream)", known_frame_is_listed),
        ]
    ),
    ("dali", "Pipeline", "self._gpu.make_current_wait(self._stream)", "pass", graph_outputs),
    ("dali", "Pipeline", "throttle.wait()", "pass", host_far_ahead_of_a_graph),
    ("loading.engine", "_ProcessState", "self.throttle.wait()", "pass", host_far_ahead),
    ("loading.throttle", "Throttle", "self._device.wait_for(event)", "pass", host_far_ahead),
    ("loading.throttle", "Throttle", ", stream} -", "} -", host_far_ahead_on_a_named_stream),
    *(
        (module, owner, line, replacement, host_far_ahead_with_large_results)
        for module, owner, line, replacement in [
            ("loading.transforms", "TransformRunner", "self._throttle.wait()", "pass"),
            ("loading.transforms", "TransformRunner", "count(_bytes_held_by(tensors))", "count(0)"),
            ("loading.throttle", "Throttle", "if stepwise:", "if False:"),
        ]
    ),
]


def case(value, scenario):
    needs_dali = scenario in (through_dali, graph_outputs, host_far_ahead_of_a_graph)
    return pytest.param(value, marks=[pytest.mark.extras] if needs_dali else [])


@pytest.mark.parametrize(
    "scenario", [case(s, s) for s in dict.fromkeys(row[-1] for row in ORDERINGS)]
)
def test_the_scenario_holds(simulated, tmp_path, scenario):
    scenario(simulated, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "row",
    [case(row, row[-1]) for row in ORDERINGS],
    ids=[f"{n}-{row[-1].__name__}" for n, row in enumerate(ORDERINGS)],
)
def test_the_scenario_fails_without_its_ordering(simulated, tmp_path, monkeypatch, row):
    name, owner, line, replacement, scenario = row
    module = importlib.import_module(f"framefeed.{name}")
    original = getattr(module, owner)
    source = inspect.getsource(original)
    assert source.count(line) == 1
    made = {}
    exec(source.replace(line, replacement), vars(module), made)
    if inspect.isfunction(original):
        monkeypatch.setattr(module, owner, made[owner])
    for member, value in vars(made[owner]).items():
        if inspect.isfunction(value):
            monkeypatch.setattr(original, member, value)
    with pytest.raises((AssertionError, RuntimeError)) as caught:
        scenario(simulated, tmp_path)
    assert caught.type is AssertionError or "came out wrong" in str(caught.value)


def test_every_wait_and_record_stream_is_in_the_table():
    package = Path(ff.__file__).parent
    calls = re.compile(r"(?:device|gpu|throttle)\.(?:wait\w*|make_current_wait|record_stream)\(")
    in_source = sum(len(calls.findall(path.read_text())) for path in package.rglob("*.py"))
    assert in_source == sum(len(calls.findall(row[2])) for row in ORDERINGS)


@pytest.mark.parametrize("io", ["mmap", "pread", "direct"])
@pytest.mark.parametrize("backend", ["native", pytest.param("dali", marks=pytest.mark.extras)])
def test_a_slow_consumer_on_another_stream_reads_its_own_batches(simulated, tmp_path, backend, io):
    slow_consumer(simulated, tmp_path, backend=backend, io=io)


def test_a_slow_consumer_reads_its_own_neighbour_lists(simulated):
    frames, stream, reads = [crystal(9, 4, seed) for seed in range(6)], simulated.stream(), []
    options = {"device": "cuda", "collate": "pack", "batch_transforms": [ff.Neighbors(3)]}
    with ff.Loader(dataset_of(frames), backend="native", **options) as loader, simulated.on(stream):
        for batch in loader:
            assert batch["edge_ptr"][-1] == len(batch["unit_shifts"])
            reads.append({key: simulated.read_later(tensor) for key, tensor in batch.items()})
    stream.synchronize()
    for batch, frame in zip(reads, frames, strict=True):
        assert_lists(rows_in(batch, [0, 9]), [every_pair(frame, 3)])


@pytest.mark.parametrize("io", ["pread", "direct"])
def test_an_early_exit_leaves_nothing_running(simulated, tmp_path, io):
    simulated.kvikio.posix = False
    with loader_of(tmp_path, io=io) as loader:
        for epoch, stop in enumerate((1, 2, 5)):
            loader.set_epoch(epoch)
            for batch in itertools.islice(loader, stop):
                assert_same(batch["frames"], FRAMES[batch["frame_index"].tolist()])
    kvikio = simulated.kvikio
    assert (simulated.pending(), kvikio.open_handles, kvikio.registered) == (0, 0, {})


@pytest.mark.parametrize("io", ["pread", "direct"])
@pytest.mark.parametrize(
    ("call", "after"), [("empty", 1), ("empty", 2), ("pinned", 0), ("copy", 0), ("launch", 1)]
)
def test_a_lane_is_sound_after_an_error_in_mid_chunk(simulated, tmp_path, io, call, after):
    calls = itertools.count()

    def fail():
        if next(calls) == after:
            raise torch.OutOfMemoryError("planted")

    dataset = scan(tmp_path)
    load(dataset, [0], device="cuda", backend="native", io=io)  # The route's first use.
    with ff.Feed(dataset, device="cuda", backend="native", io=io) as feed:
        simulated.fail[call] = fail
        feed.prefetch_fused_batches([[0, 9], [30]])
        with pytest.raises(torch.OutOfMemoryError, match="planted"):
            list(feed.get_fused_batches())
        assert simulated.pending() == 0
        assert_same(feed.load_batches([[5, 1]])[0]["frames"], FRAMES[[5, 1]])


def test_a_kept_tensor_stays_valid_and_keeps_at_most_8_mib_alive(simulated):
    frames = noise((40, 512, 512))
    with ff.Feed(ff.open_frames(frames), device="cuda", backend="native") as feed:
        kept = feed.load_batches([[i] for i in range(40)])[21]["frames"]
        feed.load_batches([[i] for i in range(39, -1, -1)])
    assert_same(kept, frames[21:22])
    assert kept.nbytes <= simulated.allocated() <= 8 << 20


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
def test_a_transform_may_return_a_sparse_tensor(simulated, tmp_path, monkeypatch, layout):
    recorded, record = set(), simulated.record_stream

    def noting(tensor, stream):
        if tensor.layout != torch.strided:
            record(tensor, stream)
        recorded.add(tensor.data_ptr())

    monkeypatch.setattr(simulated, "record_stream", noting)
    sparse = torch.eye(3).cuda().to_sparse(layout=layout)
    with loader_of(tmp_path, batch_transforms=[lambda _: {"edges": sparse}]) as loader:
        assert next(iter(loader))["edges"] is sparse
    kinds = {torch.sparse_csr: ("crow_", "col_"), torch.sparse_csc: ("ccol_", "row_")}
    indices = [getattr(sparse, f"{kind}indices")() for kind in kinds.get(layout, ("",))]
    assert {part.data_ptr() for part in (sparse.values(), *indices)} <= recorded


def test_record_stream_guards_a_tensor_on_any_other_stream(simulated, tmp_path):
    stream = simulated.stream()
    with ff.Feed(scan(tmp_path), device="cuda", backend="native") as feed:
        tensor = feed.load_batches([[0], [1], [2]])[1]["frames"]
        simulated.record_stream(tensor, stream)
        with simulated.on(stream):
            read = simulated.read_later(tensor)
        del tensor
        feed.load_batches([[3], [4], [5]])
    stream.synchronize()
    assert_same(read, FRAMES[1:2])
