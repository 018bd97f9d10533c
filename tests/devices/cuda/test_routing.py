"""Which route each field takes, what `stats` says of it, and how much staging memory it needs."""

import numpy as np
import pytest

import framefeed as ff
from framefeed.devices.cuda import device
from framefeed.read import direct, gds
from tests.support import assert_same, noise, saved

LARGE, SMALL = noise((6, 512, 513)), noise((6, 9))  # A large frame is just over 1 MiB.


def stats_of(tmp_path, **options):
    files = {"x": saved(tmp_path / "x.npy", LARGE), "y": saved(tmp_path / "y.npy", SMALL)}
    with ff.Feed(ff.open_frames(files), device="cuda", backend="native", **options) as feed:
        (batch,) = feed.load_batches([[5, 0, 2]])
    assert_same(batch["x"], LARGE[[5, 0, 2]])
    assert_same(batch["y"], SMALL[[5, 0, 2]])
    return feed.stats


@pytest.fixture
def with_gds(simulated, monkeypatch):
    simulated.kvikio.posix, simulated.kvikio.properties.is_gds_available = False, True
    monkeypatch.setattr(gds, "mounts", lambda: {"/": "xfs"})
    return simulated.kvikio


def test_auto_reads_only_the_large_field_directly(with_gds, tmp_path):
    expected = {"direct": LARGE[:3].nbytes, "pread": SMALL[:3].nbytes}
    assert stats_of(tmp_path).bytes_by_route == expected


@pytest.mark.parametrize("lacking", ["cufile", "driver", "file system"])
def test_auto_reads_nothing_directly_without_gds(with_gds, tmp_path, monkeypatch, lacking):
    with_gds.posix = lacking == "cufile"
    with_gds.properties.is_gds_available = lacking != "driver"
    if lacking == "file system":
        monkeypatch.setattr(gds, "mounts", lambda: {"/": "xfs", str(tmp_path): "overlay"})
    stats = stats_of(tmp_path)
    assert (stats.bytes_by_route, stats.gds) == ({"pread": 3 * (512 * 513 + 9) * 4}, "POSIX")


def test_small_frames_go_directly_only_where_they_merge(with_gds, tmp_path):
    dataset = ff.open_frames(saved(tmp_path / "x.npy", noise((4096, 256))))
    for indices, route in ((range(2048), "direct"), (range(0, 4096, 2), "pread")):
        with ff.Feed(dataset, device="cuda", backend="native") as feed:
            feed.load_batches([indices])
            assert feed.stats.bytes_by_route == {route: 2 << 20}


def test_small_files_do_not_start_cufile(simulated, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(device, "cufile_state", lambda: asked.append(True))
    ff.Feed(ff.open_frames(saved(tmp_path / "y.npy", SMALL)), device="cuda").close()
    assert not asked


@pytest.mark.parametrize(
    ("posix", "forced", "may_fall_back", "threshold", "label"),
    [
        (True, False, True, 1 << 14, "POSIX"),
        (False, False, False, 1 << 14, "cuFile (unverified)"),
        (False, True, True, 1 << 14, "cuFile (unverified)"),
        (False, True, False, 1 << 14, "GDS (verified)"),
        (False, True, False, 1 << 30, "POSIX"),
    ],
)
def test_gds_is_verified_only_with_every_fallback_off(
    with_gds, tmp_path, posix, forced, may_fall_back, threshold, label
):
    with_gds.posix, with_gds.forced, with_gds.threshold = posix, forced, threshold
    with_gds.properties.allow_compat_mode = may_fall_back
    assert stats_of(tmp_path, io="direct").gds == label


def test_long_reads_are_split_on_block_boundaries(simulated, tmp_path, monkeypatch):
    monkeypatch.setattr(direct, "MOST_BYTES", 1 << 18)
    stats_of(tmp_path, io="direct")
    _, offsets, sizes, addresses = zip(*simulated.kvikio.reads, strict=True)
    assert max(sizes) == 1 << 18
    assert not (np.array([offsets, addresses]) % 4096).any()


@pytest.mark.parametrize("io", ["mmap", "pread", "direct"])
def test_staging_stays_within_its_stated_bound(simulated, tmp_path, io):
    frames, buffer_bytes = noise((400, 4200)), 2 << 20
    dataset = ff.open_frames(saved(tmp_path / "x.npy", frames))
    options = {"backend": "native", "io": io, "buffer_bytes": buffer_bytes}
    with ff.Loader(dataset, 4, shuffle=True, device="cuda", **options) as loader:
        for _ in range(2):
            for _ in loader:
                assert simulated.allocated() <= 2 * buffer_bytes
        assert sum(block.nbytes for block in simulated.pinned) <= 9 / 8 * buffer_bytes


def test_the_device_that_is_named_is_the_only_one_used(simulated, tmp_path):
    with ff.Feed(ff.open_frames(SMALL), device="cuda:1", backend="native", resident=True) as feed:
        assert_same(feed.load_batches([[3]])[0]["frames"], SMALL[[3]])
    assert simulated.indices == {1}
