"""Zarr folders and archives that are written here by hand, so that no peer is needed."""

import gzip
import json
import pickle
import shutil
import zipfile
import zlib

import numpy as np
import pytest

import framefeed as ff
from framefeed.formats.registry import member_shapes
from tests.formats.damage import assert_frames_or_data_error, mutants
from tests.formats.files import frames_of, written
from tests.support import assert_same, load, noise

FRAMES = noise((4, 3, 5), "u2")
BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
DEFLATE = {"name": "numcodecs.zlib", "configuration": {}}


def json_file(path, **document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))


def version_2(path, values=FRAMES, **changes):
    """A block for each entry of the first axis."""
    layout = {"shape": values.shape, "chunks": (1, *values.shape[1:]), "order": "C"}
    encoding = {"dtype": "<u2", "compressor": {"id": "zlib"}, "filters": None, "fill_value": 7}
    json_file(path / ".zarray", **{"zarr_format": 2} | layout | encoding | changes)
    for number, block in enumerate(values):
        written(path / f"{number}{'.0' * block.ndim}", zlib.compress(block.tobytes()))
    return path


def sharded(path):
    """One shard, whose index has no checksum."""
    inner = {"chunk_shape": [1, 3, 5], "codecs": [BYTES, DEFLATE], "index_codecs": [BYTES]}
    json_file(
        path / "zarr.json",
        zarr_format=3,
        node_type="array",
        shape=FRAMES.shape,
        data_type="uint16",
        fill_value=7,
        chunk_grid={"name": "regular", "configuration": {"chunk_shape": FRAMES.shape}},
        chunk_key_encoding={"name": "default", "configuration": {"separator": "."}},
        codecs=[{"name": "sharding_indexed", "configuration": inner}],
    )
    blocks = [zlib.compress(frame.tobytes()) for frame in FRAMES]
    sizes = np.array(list(map(len, blocks)), "<u8")
    index = np.stack([sizes.cumsum() - sizes, sizes], axis=1)
    written(path / "c.0.0.0", b"".join(blocks) + index.tobytes())
    return path


def zipped(folder, compression=zipfile.ZIP_STORED, inside=""):
    with zipfile.ZipFile(path := folder.with_suffix(".zip"), "w", compression) as archive:
        for file in sorted(folder.rglob("*")):
            archive.write(file, inside + str(file.relative_to(folder)))
    return path


def test_an_absent_block_is_the_fill_value_and_other_files_are_no_blocks(tmp_path):
    path = version_2(tmp_path / "x.zarr")
    for stray in ("2.0.0.partial", "02.0.0", "4.0.0", "0.1.0", "._1.0.0", "notes-1.txt"):
        shutil.copy(path / "0.0.0", path / stray)
    (path / "1").touch()  # As buckets mark a folder.
    (path / "1.0.0").unlink()
    assert_same(frames_of(path), np.where(np.arange(4)[:, None, None] == 1, np.uint16(7), FRAMES))


def test_a_fill_value_of_minus_zero_keeps_its_sign(tmp_path):
    path = version_2(tmp_path / "x.zarr", FRAMES[:0], shape=(1, 3, 5), dtype="<f4", fill_value=-0.0)
    assert frames_of(path).signbit().all()


@pytest.mark.parametrize("compressor", [{"id": "zlib"}, None])
@pytest.mark.parametrize("frame_ndim", [1, 2])
def test_a_million_blocks_are_looked_for_only_when_read(tmp_path, compressor, frame_ndim):
    path = version_2(tmp_path / "x.zarr", shape=(10**6, 3, 5), compressor=compressor)
    for number, frame in enumerate(() if compressor else FRAMES):
        written(path / f"{number}.0.0", frame.tobytes())
    (path / "5.0.0").symlink_to(tmp_path / "a listing would stop here")
    written(path / "6.0.0", b"")
    dataset, rows = ff.open(path, frame_ndim=frame_ndim), 3 if frame_ndim == 1 else 1
    expected = np.concatenate([FRAMES, np.full_like(FRAMES[:1], 7)])
    assert_same(load(dataset, range(5 * rows))["frames"].reshape(5, 3, 5), expected)
    with pytest.raises(ff.DataError, match="is damaged.*6.0.0"):
        load(dataset, [6 * rows])
    shutil.rmtree(path)
    with pytest.raises(ff.DataError, match="x.zarr.* was deleted"):
        load(dataset, [0])


def test_a_link_to_a_missing_block_is_not_the_fill_value(tmp_path):
    (block := version_2(tmp_path / "x.zarr") / "1.0.0").unlink()
    block.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ff.DataError, match="1.0.0 is a link to a file that is missing"):
        frames_of(block.parent)


@pytest.mark.parametrize("write", [version_2, sharded])
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("inside", ["", "x.zarr/"])
def test_a_zipped_folder_opens_and_pickles(tmp_path, write, compression, inside):
    dataset = ff.open(zipped(write(tmp_path / "x.zarr"), compression, inside))
    assert_same(load(pickle.loads(pickle.dumps(dataset)), [3, 0, 1])["frames"], FRAMES[[3, 0, 1]])


@pytest.mark.parametrize("packed", [lambda path: path, zipped])
def test_a_group_gives_its_only_array_or_lists_them(tmp_path, packed):
    json_file((root := tmp_path / "x.zarr") / ".zgroup", zarr_format=2)
    version_2(root / "entry/scan")
    version_2(root / "names", dtype="|O")
    assert_same(frames_of(packed(root)), FRAMES)
    version_2(root / "dark", FRAMES[:1])
    path = packed(root)
    assert member_shapes(str(path)) == {"dark": (1, 3, 5), "entry/scan": (4, 3, 5)}
    for address, example in (path, "entry/scan"), (f"{path}#dank", "dark"):
        with pytest.raises(ff.DataError, match=f'one of dark, entry/scan, as in ".*#{example}"'):
            ff.open(address)
    for member in ("entry", "/entry/scan/"):
        assert_same(load(ff.open(f"{path}#{member}"))["frames"], FRAMES)


def test_an_array_has_no_members(tmp_path):
    with pytest.raises(ff.DataError, match="x.zarr is one Zarr array, so it has no member 'a'"):
        ff.open(f"{version_2(tmp_path / 'x.zarr')}#a")


def zspy(root, values, navigates):
    for group in ("", "Experiments", "Experiments/a"):
        json_file(root / group / ".zgroup", zarr_format=2)
    version_2(root / "Experiments/a/data", values)
    for axis, flag in enumerate(navigates):
        json_file(root / f"Experiments/a/axis-{axis}/.zattrs", navigate=flag)
    return root


@pytest.mark.parametrize("last", [False, True])
def test_a_zspy_gives_its_signal_by_its_axes_however_that_is_named(tmp_path, last):
    scan = FRAMES.reshape(2, 2, 3, 5)
    values = scan.transpose(2, 3, 0, 1) if last else scan
    root = zspy(tmp_path / "x.zspy", values, [not last] * 2 + [last] * 2)
    assert ff.open(root).scan_shape == (2, 2)
    version_2(root / "Experiments/a/metadata/markers")
    for end in ("", "#Experiments/a/data", "/Experiments/a", "/Experiments/a/data/"):
        assert_same(frames_of(f"{root}{end}"), FRAMES)


def test_a_zspy_whose_scan_axes_lie_apart_needs_to_be_told(tmp_path):
    root = zspy(tmp_path / "x.zspy", FRAMES, [True, False, True])
    with pytest.raises(ff.DataError, match="x.zspy.*frames_last=False"):
        ff.open(root)
    assert_same(frames_of(root, frames_last=False), FRAMES)


def changed(path, change):
    document = json.loads((path / "zarr.json").read_text())
    change(document)
    json_file(path / "zarr.json", **document)
    return path


@pytest.mark.parametrize("value", [{"must_understand": True}, {"name": "x"}, 1])
@pytest.mark.parametrize(
    "holder",
    [
        lambda document: document,
        lambda document: document["chunk_grid"]["configuration"],
        lambda document: document["codecs"][0]["configuration"],
        lambda document: document["codecs"][0]["configuration"]["codecs"][0]["configuration"],
    ],
)
def test_an_unknown_field_is_refused_unless_it_may_be_ignored(tmp_path, holder, value):
    path = changed(sharded(tmp_path / "x.zarr"), lambda doc: holder(doc).update(later=value))
    with pytest.raises(ff.DataError, match="x.zarr uses the .* 'later'"):
        ff.open(path)
    changed(path, lambda doc: holder(doc).update(later={"must_understand": False}))
    assert_same(frames_of(path), FRAMES)


def test_a_group_with_an_unknown_field_is_refused(tmp_path):
    sharded(tmp_path / "x.zarr/scan")
    json_file(tmp_path / "x.zarr/zarr.json", zarr_format=3, node_type="group", later={})
    with pytest.raises(ff.DataError, match="x.zarr/zarr.json uses the extension 'later'"):
        ff.open(tmp_path / "x.zarr")


def test_a_gzip_block_is_all_of_its_members(tmp_path):
    path = version_2(tmp_path / "x.zarr", FRAMES[:1], compressor={"id": "gzip"})
    members = [gzip.compress(row.tobytes()) for row in FRAMES[0]]
    written(path / "0.0.0", b"".join(members[:2]) + bytes(3) + gzip.compress(b"") + members[2])
    assert_same(frames_of(path), FRAMES[:1])
    for wrong in (members[:2], members * 2, [*members, b"junk"]):
        written(path / "0.0.0", b"".join(wrong))
        with pytest.raises(ff.DataError, match="Frame 0 of .*x.zarr is damaged"):
            frames_of(path)


@pytest.mark.parametrize("frames", [4, 30_000])
def test_an_uncompressed_block_of_another_size_is_damaged(tmp_path, frames):
    path = version_2(tmp_path / "x.zarr", FRAMES[:0], shape=(frames, 3, 5), compressor=None)
    written(path / "0.0.0", FRAMES[0].astype("<u4").tobytes())
    with pytest.raises(ff.DataError, match="0.0.0 has the wrong size"):
        frames_of(path, [0])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"compressor": {"id": "bz2"}}, "uses the codec 'bz2'"),
        ({"filters": [{"id": "fixedscaleoffset"}]}, "uses the codec 'fixedscaleoffset'"),
        ({"dtype": "<U4"}, "uses the data type '<U4'"),
        ({"zarr_format": 4}, "uses version 4"),
        ({"chunks": [1, 3]}, "do not fit its shape"),
        ({"fill_value": -1}, "fill value -1 is no uint16"),
    ],
)
def test_what_is_not_decoded_is_refused_by_name(tmp_path, changes, cause):
    with pytest.raises(ff.DataError, match=f"x.zarr .*{cause}"):
        ff.open(version_2(tmp_path / "x.zarr", **changes))


def test_an_array_that_was_removed_after_opening_is_not_all_fill_values(tmp_path):
    dataset = ff.open(path := version_2(tmp_path / "x.zarr"))
    for file in path.iterdir():
        file.unlink()
    with pytest.raises(ff.DataError, match="x.zarr.* was deleted"):
        load(dataset)


@pytest.mark.parametrize(
    ("write", "name"), [(version_2, ".zarray"), (sharded, "zarr.json"), (sharded, "c.0.0.0")]
)
def test_any_bytes_give_frames_or_a_data_error(tmp_path, write, name):
    path = write(tmp_path / "x.zarr")
    assert_frames_or_data_error(path, path / name, mutants((path / name).read_bytes(), 100))


def test_any_archive_gives_frames_or_a_data_error(tmp_path):
    path = zipped(sharded(tmp_path / "x.zarr"), zipfile.ZIP_DEFLATED)
    assert_frames_or_data_error(path, path, mutants(path.read_bytes(), 100))


def with_one_value_replaced(node):
    yield from (None, True, -1, 2**70, 1e400, "", "0x", [], [[]], {}, [2**40] * 3, [1] * 3)
    for key in node if isinstance(node, dict) else range(len(node) * isinstance(node, list)):
        for other in with_one_value_replaced(node[key] if hasattr(node[key], "__len__") else ""):
            changed = node.copy()
            changed[key] = other
            yield changed


@pytest.mark.parametrize(("write", "name"), [(version_2, ".zarray"), (sharded, "zarr.json")])
def test_any_json_gives_frames_or_a_data_error(tmp_path, write, name):
    path = write(tmp_path / "x.zarr")
    documents = with_one_value_replaced(json.loads((path / name).read_text()))
    contents = [*(json.dumps(document).encode() for document in documents), b"[" * 100_000]
    assert_frames_or_data_error(path, path / name, contents)
