"""The first use of a kernel, of DALI and of the direct route is on a known chunk."""

import ctypes
import os

import pytest

import framefeed as ff
from framefeed.base.dtypes import Element
from framefeed.devices.cuda import compiler, known
from framefeed.devices.cuda.executor import verify
from framefeed.devices.cuda.first_use import WrongBytesError
from framefeed.ops.stages import Variant
from tests.simulation import kernels
from tests.support import assert_same, noise, saved

FRAMES = noise((3, 512, 513))
VARIANTS = [
    Variant("rows", Element("uint16", True), "float32", "float32"),
    Variant("rows", Element("int32"), "int32", "int32"),
    Variant("image", Element("uint16", True), "float32", "bfloat16"),
    Variant("image", Element("uint8"), "bool", "bool"),
    Variant("bins", Element("uint16", True), "int32", "float32"),
    Variant("rows", Element("int16", True), "float64", "float64", "float64"),
    Variant("image", Element("uint8"), "float32", "int16", "float32"),
    Variant("bins", Element("float16"), "float32", "bfloat16", "float32"),
    Variant("types", Element("int64"), "float64", "int32"),
    Variant("sums", Element("float32"), "float64", "float64"),
    Variant("random", Element("float32"), "float32", "float32"),
    Variant("box_copy", Element("complex64"), "complex64", "complex64"),
]


def loaded(tmp_path, **options):
    """Check a batch from a file that is not in the page cache, and return its closed Feed."""
    path = saved(tmp_path / "x.npy", FRAMES)
    with ff.Feed(ff.open_frames(path), device="cuda", **options) as feed:
        with open(path) as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert_same(feed.load_batches([[2, 0]])[0]["frames"], FRAMES[[2, 0]])
    return feed


def spoil(address):
    """Change one byte of what has arrived at an address."""
    ctypes.memset(address + 300, 0xFF, 1)


def refuse(*_):
    raise RuntimeError("planted")


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_a_known_chunk_runs_its_variant_and_notices_a_wrong_one(simulated, monkeypatch, variant):
    verify(known.for_kernel(variant), 0)
    assert simulated.launches[0][0] == variant
    monkeypatch.setattr(kernels, "build", lambda _: lambda *_: None)
    with pytest.raises(WrongBytesError):
        verify(known.for_kernel(variant), 0)


def test_every_shipped_kernel_has_a_known_chunk():
    shipped = {path.stem for path in compiler.KERNELS.glob("*.cu")}
    with_their_own = {"neighbors", "bitshuffle", "tiles"}  # A known frame, and known blocks.
    assert {v.kernel for v in VARIANTS} == shipped - with_their_own


def test_each_kernel_is_tried_once_in_a_process(simulated, tmp_path):
    simulated.restart()
    loaded(tmp_path, backend="native")
    first = len(simulated.launches)
    loaded(tmp_path, backend="native")
    assert (first, len(simulated.launches) - first) == (2 + 2 * 2, 2)


def test_a_wrong_kernel_is_an_error_every_time(simulated, tmp_path, monkeypatch):
    simulated.restart()
    build = kernels.build
    monkeypatch.setattr(
        kernels, "build", lambda v: (lambda *_: None) if v.target == "uint32" else build(v)
    )
    for _ in range(2):
        with pytest.raises(RuntimeError, match="kernel rows_uint32.* does not work on cuda:0"):
            loaded(tmp_path)


@pytest.mark.extras
@pytest.mark.parametrize(
    ("hook", "fault", "cause"),
    [("after_upload", spoil, "1 of 9,213 bytes"), ("before_run", refuse, "planted")],
)
def test_a_faulty_dali_is_left_with_one_warning_or_raises_if_named(
    simulated, tmp_path, hook, fault, cause
):
    setattr(simulated.dali, hook, fault)
    with pytest.warns(UserWarning, match=f"DALI does not work here.*{cause}") as warned:
        feeds = [loaded(tmp_path) for _ in range(2)]
    assert len(warned) == 1
    assert all("backend=native" in repr(feed) for feed in feeds)
    with pytest.raises(RuntimeError, match=f"DALI does not work here.*{cause}"):
        loaded(tmp_path, backend="dali")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda address, count: spoil(address) or count, "1 of 65,536 bytes from .*x.npy"),
        (lambda address, count: -5011, "x.npy.*cuFile error 5011"),
        (lambda address, count: 0, "x.npy.*returned only 0"),
    ],
    ids=["wrong", "failed", "short"],
)
def test_a_faulty_direct_route_is_left_with_one_warning_or_raises_if_named(
    simulated, tmp_path, fault, cause
):
    vars(simulated.kvikio).update(posix=False, module=True, after_read=fault)
    simulated.mount({"/": "xfs"})
    with pytest.warns(UserWarning, match=f"Direct reads do not work here.*{cause}") as warned:
        feeds = [loaded(tmp_path, backend="native") for _ in range(2)]
    assert (len(warned), len(simulated.kvikio.reads)) == (1, 1)
    assert all(feed.stats.bytes_by_route.keys() == {"pread"} for feed in feeds)
    with pytest.raises(RuntimeError, match=f"Direct reads do not work here.*{cause}"):
        loaded(tmp_path, backend="native", io="direct")
