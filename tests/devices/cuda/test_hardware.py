"""What only a card can show. The shared suite's `gpu` cases cover values."""

import itertools
import time

import pytest
import torch

import framefeed as ff
from framefeed.cli.doctor import doctor
from tests.support import assert_same, noise, run_python, saved

pytestmark = pytest.mark.gpu
DALI = pytest.param("dali", marks=[pytest.mark.extras, pytest.mark.needs("nvidia.dali")])


def test_the_doctor_finds_no_mismatch(tmp_path):
    assert doctor(tmp_path, as_json=False) == 0


@pytest.mark.parametrize("backend", ["native", DALI])
def test_a_slow_consumer_on_another_stream_reads_its_own_batches(tmp_path, backend):
    frames, stream, copies = noise((256, 64, 64)), torch.cuda.Stream(), []
    dataset = ff.open_frames(saved(tmp_path / "scan.npy", frames))
    loader = ff.Loader(dataset, 8, shuffle=True, backend=backend, buffer_bytes=2 << 20)
    with loader, torch.cuda.stream(stream):
        for batch in itertools.chain(loader, loader):
            torch.cuda._sleep(10_000_000)
            copies.append((batch["frame_index"].clone(), batch["frames"].clone()))
    stream.synchronize()
    for indices, copy in copies:
        assert_same(copy, frames[indices.cpu().numpy()])


@pytest.mark.hardware
def test_a_batch_of_over_2_to_the_31_elements_is_whole():
    if torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("this needs 6 GiB of free GPU memory")
    frames, margin = noise((1, 64, 64), "uint8") + 1, 46_400
    dataset = ff.open_frames(frames).transform("frames", ff.Pad((margin, 0, margin, 0)))
    with ff.Feed(dataset, device="cuda") as feed:
        padded = feed.load_batches([[0]])[0]["frames"]
    assert_same(padded[:, margin:, margin:], frames)
    padded[:, margin:, margin:] = 0
    assert padded.max() == 0


def test_the_second_gpu_is_used_without_a_context_on_the_first():
    if torch.cuda.device_count() < 2:
        pytest.skip("this needs two GPUs")
    script = """
        import numpy as np, torch, framefeed as ff
        dataset = ff.open_frames(np.ones((1024, 1024)))  # Enough for the throttle to set marks.
        for batch in ff.Loader(dataset, 4, device=1, backend="native", buffer_bytes=1 << 20):
            frames = batch["frames"]
        print(frames.device, torch._C._cuda_hasPrimaryContext(0))
    """
    assert run_python(script).stdout.split() == ["cuda:1", "False"]


def test_a_graph_is_captured_while_chunks_load():
    frames, graph, total = noise((512, 64, 64)), torch.cuda.CUDAGraph(), torch.zeros(1).cuda()
    with ff.Feed(ff.open_frames(frames), device="cuda", backend="native") as feed:
        with torch.cuda.graph(graph):
            total += 1
            feed.prefetch_fused_batches([range(512)])  # A new lane allocates on another thread.
            while not feed.stats.frames:
                time.sleep(0.001)
        (batch,) = feed.get_fused_batches()
    graph.replay()
    assert total.item() == 1
    assert_same(batch["frames"], frames)


@pytest.mark.parametrize(("call", "index"), [("set_device(0)", 0), ("get_device_name(0)", 1)])
def test_setting_the_first_gpu_overrules_the_local_rank_and_naming_it_does_not(call, index):
    if torch.cuda.device_count() < 2:
        pytest.skip("this needs two GPUs")
    script = f"""
        import numpy as np, torch, framefeed as ff
        torch.cuda.{call}
        print(ff.Feed(ff.open_frames(np.ones((4, 9)))).load_batches([[0]])[0]["frames"].device)
    """
    assert run_python(script, env={"LOCAL_RANK": "1"}).stdout.strip() == f"cuda:{index}"


@pytest.mark.extras
@pytest.mark.needs("kvikio")
def test_a_direct_read_may_span_torchs_expandable_segments(tmp_path):
    """The driver reports each 20 MiB of such memory as an allocation, and cuFile checks ranges."""
    path = saved(tmp_path / "scan.npy", noise((12, 1024, 1024)))
    script = f"""
        import numpy as np, framefeed as ff
        with ff.Feed(ff.open_frames({str(path)!r}), device="cuda", io="direct") as feed:
            frames = feed.load_batches([range(12)])[0]["frames"]
        print(np.array_equal(frames.cpu().numpy(), np.load({str(path)!r})))
    """
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    assert run_python(script, env=settings).stdout.strip() == "True"
