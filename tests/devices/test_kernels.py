"""Every kernel against torch or NumPy, on every executor. This file also runs under sanitizers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

import framefeed as ff
from framefeed.routes.local import LocalFiles
from tests.generated import given, st
from tests.support import assert_near, assert_same, load, noise, saved, tensor_of, write_system

REAL = ["bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"]
REAL += ["float16", "float32", "float64"]
STORED = [*REAL, "complex64", "complex128"]


def converted(array, *ops, **options):
    """Return an array's frames as one batch, after these ops."""
    return load(ff.open_frames(array).transform("frames", *ops), **options)["frames"]


def bilinear(x, scale):
    """Return torch's bilinear resampling of the last two axes."""
    if x.is_complex():
        return torch.complex(bilinear(x.real, scale), bilinear(x.imag, scale))
    planes = F.interpolate(x.reshape(-1, 1, *x.shape[-2:]), scale_factor=scale, mode="bilinear")
    return planes.reshape(*x.shape[:-2], *planes.shape[-2:])


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("dtype", STORED)
def test_copies_keep_every_bit(executor, dtype, order):
    dtype = np.dtype(dtype).newbyteorder(order)
    bits = np.random.default_rng(0).integers(
        0, 2 if dtype.kind == "b" else 256, (5, 333 * dtype.itemsize), np.uint8
    )
    array = bits.view(dtype)
    native = array if dtype.isnative else array.byteswap()
    assert converted(array, **executor).numpy().tobytes() == native.tobytes()


@pytest.mark.parametrize(
    ("source", "target"),
    [
        *((source, "float32") for source in REAL if source != "float32"),
        *(("float32", target) for target in [*STORED, "bfloat16"] if target != "float32"),
        *[(">u2", "float32"), (">f4", "float64"), (">c8", "complex128"), (">f2", "int16")],
        *[("int64", "uint8"), ("int8", "uint32"), ("float64", "float16"), ("int16", "bool")],
    ],
)
def test_casts_equal_torchs(executor, source, target):
    array = noise((4, 70), source)
    array[0, :3] = 0
    if array.dtype.kind == "i":
        array = array * np.array(-30 if array.itemsize > 1 else -1, array.dtype)
    dtype = getattr(torch, target)
    assert_same(converted(array, ff.Cast(dtype), **executor), tensor_of(array).to(dtype))


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_every_narrow_float_widens_exactly(executor, name):
    dtype = getattr(torch, name)
    every = torch.from_numpy(np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")).view(
        dtype
    )[None]
    assert_same(converted(every, ff.Cast(torch.float32), **executor), every.float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrowing_rounds_as_torch_does_at_every_tie(executor, dtype):
    upper = np.arange(1 << 20, dtype=np.uint32) << 12
    values = np.stack([upper, upper + 1, upper - 1]).view(np.float32)
    assert_same(converted(values, ff.Cast(dtype), **executor), torch.from_numpy(values).to(dtype))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64", "uint64"])
def test_floats_saturate_as_integers_and_nan_is_zero(executor, dtype):
    values = np.array([[np.nan, np.inf, -np.inf, 1e30, -1e30, 2.9, -0.9]], np.float32)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    expected = np.array([[0, high, low, high, low, 2, 0]], dtype)
    assert_same(converted(values, ff.Cast(dtype), **executor), expected)


def test_subnormals_survive_casts_and_arithmetic(executor):
    tiny = np.full((1, 2, 2), 1e-42, np.float32)
    assert_same(converted(tiny, ff.Cast("float64"), **executor), tiny.astype(np.float64))
    assert_same(converted(tiny, ff.Scale(2.0), **executor), tiny * 2)


@pytest.mark.parametrize("header", [1, 2, 4, 8])
def test_frames_may_start_at_any_byte(target, tmp_path, header):
    array = noise((3, 9, 12), "float32")
    (tmp_path / "a.raw").write_bytes(
        bytes(header) + b"".join(frame.tobytes() + b"xyz" for frame in array)
    )
    raw = ff.Raw(tmp_path / "a.raw", "float32", (9, 12), header=header, gap=3)
    assert_same(converted(raw, ff.Cast("float64"), **target), array.astype(np.float64))
    assert_same(converted(raw, ff.Pad((1, 1, 1, 1)), **target), F.pad(tensor_of(array), (1,) * 4))
    assert_near(converted(raw, ff.Resample(2), **target), bilinear(tensor_of(array), (2.0, 2.0)))


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize(
    "scale",
    [(2, 2), (1.15, 1.3), (0.5, 0.37), (3.3, 0.9), (1, 2), (2, 1), (1.004, 0.999), (0.02, 7)],
)
def test_resampling_equals_torchs(executor, dtype, scale):
    array = noise((2, 100, 61), dtype)
    expected = bilinear(tensor_of(array), tuple(map(float, scale)))
    assert_near(converted(array, ff.Resample(scale), **executor), expected)
    conserved = converted(array, ff.Resample(scale, conserve_intensity=True), **executor)
    assert_near(conserved, expected / (scale[0] * scale[1]))


def test_resampling_stays_exact_far_along_a_wide_frame(executor):
    array = noise((1, 200, 3000))
    assert_near(
        converted(array, ff.Resample((1, 1.7)), **executor), bilinear(tensor_of(array), (1.0, 1.7))
    )


@pytest.mark.parametrize("shape", [(71, 65_537), (9001, 517)])
def test_large_chunks_of_odd_frames_are_whole(target, tmp_path, shape):
    array, order = noise(shape, "uint8"), np.random.default_rng(0).permutation(shape[0])
    dataset = ff.open_frames({"file": saved(tmp_path / "x.npy", array), "memory": array})
    batch = load(dataset, order, threads=1, **target)
    assert_same(batch["file"], array[order])
    assert_same(batch["memory"], array[order])


@pytest.mark.parametrize("shape", [(23, 30_011), (2001, 517)])
def test_large_chunks_of_odd_frames_convert_whole(executor, shape):
    array = noise(shape)
    assert_same(converted(array, ff.Cast("float64"), threads=1, **executor), array.astype(float))


@pytest.mark.parametrize("collate", ["pad", "pack"])
def test_scattered_frames_are_read_straight_into_their_batches(tmp_path, monkeypatch, collate):
    arrays = [noise((9, 5001)), noise((9, 7003)), noise((9, 3)), noise((9, 6000)).astype(">f4")]
    parts = [ff.open_frames(saved(tmp_path / f"{i}.npy", x)) for i, x in enumerate(arrays)]
    order, asked = [16, 0, 29, 4, 20, 9, 4, 7], []

    def read(files, extents, targets, *rest, original=LocalFiles.read):
        asked.extend(targets.tolist())
        original(files, extents, targets, *rest)

    monkeypatch.setattr(LocalFiles, "read", read)
    frames = load(ff.concat(parts), order, device="cpu", io="pread", collate=collate)["frames"]
    rows = [torch.from_numpy(arrays[i // 9][i % 9].astype("f4")) for i in order]
    assert_same(frames, torch.cat(rows) if collate == "pack" else pad_sequence(rows, True))
    # Not the small frame, nor the swapped one, nor frame 4, which is read once for its two places.
    assert sum(0 <= at - frames.data_ptr() < frames.nbytes for at in asked) == 4


@pytest.mark.slow
@pytest.mark.parametrize("threads", [2, 3, 16])
def test_threads_share_a_chunk_without_gaps(target, tmp_path, threads):
    """A thread is woken only for some megabytes, so the frames are large."""
    array, order = noise((40, 499, 401)), np.arange(39, 0, -3)
    dataset = ff.open_frames({"file": saved(tmp_path / "x.npy", array), "memory": array})
    dataset = dataset.transform("file", ff.Resample(2), ff.Pad((1, 1, 1, 1)), ff.Resample(1.5))
    batch = load(dataset, order, threads=threads, **target)
    padded = F.pad(bilinear(tensor_of(array[order]), 2.0), (1, 1, 1, 1))
    assert_near(batch["file"], bilinear(padded, 1.5))
    assert_same(batch["memory"], array[order])


@pytest.mark.parametrize("shape", [(301, 211), (90001, 3)])
def test_large_outputs_of_odd_widths_are_whole(executor, shape):
    array = noise((5, *shape))
    actual = converted(array, ff.Pad((0, 1, 2, 0), 7), ff.Resample((2, 1.5)), threads=1, **executor)
    assert_near(actual, bilinear(F.pad(tensor_of(array), (2, 0, 0, 1), value=7), (2.0, 1.5)))


@pytest.mark.parametrize("dtype", ["bool", "uint16", "int64", "float16", "complex128"])
@pytest.mark.slow
def test_moves_keep_the_stored_type(executor, dtype):
    array = noise((3, 2, 7, 9), dtype)
    ops = ff.Orient(flip_rows=True, transpose=True), ff.Crop((1, 8, 2, 6)), ff.Pad((1, 2, 3, 4), 1)
    expected = array[..., ::-1, :].swapaxes(-1, -2)[..., 1:8, 2:6]
    expected = np.pad(expected, [(0, 0), (0, 0), (1, 2), (3, 4)], constant_values=1)
    assert_same(converted(array, *ops, **executor), expected)


@pytest.mark.parametrize("template_shape", [(7, 12), (1, 7, 12), (2, 7, 12)])
def test_the_frame_overwrites_its_window_in_a_template(executor, template_shape):
    array, template = noise((3, 2, 4, 5)), noise(template_shape, seed=1)
    expected = np.broadcast_to(template, (3, 2, 7, 12)).copy()
    expected[..., 1:5, 3:8] = array
    assert_same(converted(array, ff.Pad((1, 2, 3, 4), template), **executor), expected)


def test_arithmetic_turns_integers_into_float32_but_whole_bounds_do_not(executor):
    array = noise((3, 6), "uint16")
    assert_same(converted(array, ff.Scale(0.5, 1), **executor), array.astype(np.float32) * 0.5 + 1)
    assert_same(converted(array, ff.Clip(-5, 60), **executor), np.minimum(array, 60))
    assert_same(
        converted(array, ff.Clip(9.5), **executor), np.maximum(array.astype(np.float32), 9.5)
    )


def test_clipping_keeps_nan(executor):
    array = np.array([[np.nan, -np.inf, 0.5, 3]], np.float32)
    assert_same(converted(array, ff.Clip(0, 1), **executor), np.clip(array, 0, 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.slow
def test_narrow_floats_are_rounded_after_each_op(executor, dtype):
    frames = tensor_of(noise((2, 6, 7))).to(dtype)
    expected = (frames.float() * 1.1 + 0.3).to(dtype).clamp(5, 80)
    assert_same(converted(frames, ff.Scale(1.1, 0.3), ff.Clip(5, 80), **executor), expected)
    resampled = bilinear(frames.float(), (2.0, 2.0)).to(dtype)
    assert_near(converted(frames, ff.Resample(2), **executor), resampled, torch.finfo(dtype).eps)


def test_complex_frames_take_a_complex_gain(executor):
    array, gain = noise((2, 3, 4), "complex64"), noise((3, 4), "complex64", seed=1)
    assert_near(converted(array, ff.Scale(gain, 1j), **executor), tensor_of(array * gain + 1j))


def _random_op(draw, x):
    """An op that fits the frames `x`, and torch's result of it."""
    height, width = x.shape[-2:]
    kind = draw(st.sampled_from(["cast", "orient", "crop", "scale", "clip", "pad", "resample"]))
    floating = x if x.is_floating_point() else x.float()
    if kind == "cast":
        dtype = draw(st.sampled_from([torch.float32, torch.float64]))
        return ff.Cast(dtype), x.to(dtype)
    if kind == "orient":
        rows, columns, transpose = (draw(st.booleans()) for _ in range(3))
        x = x.flip([-2] * rows + [-1] * columns)
        return ff.Orient(rows, columns, transpose), x.mT if transpose else x
    if kind == "crop":
        top, left = draw(st.integers(0, height // 3)), draw(st.integers(0, width // 3))
        bottom, right = (
            height - draw(st.integers(0, height // 3)),
            width - draw(st.integers(0, width // 3)),
        )
        return ff.Crop((top, bottom, left, right)), x[..., top:bottom, left:right]
    if kind == "scale":
        gain = noise(draw(st.sampled_from([(), (width,), (height, width), x.shape[1:]]))) / 50
        return ff.Scale(gain, 3), floating * tensor_of(gain) + 3
    if kind == "clip":
        return ff.Clip(10, 90), x.clamp(10, 90)
    if kind == "pad":
        top, bottom, left, right = (draw(st.integers(0, 4)) for _ in range(4))
        return ff.Pad((top, bottom, left, right), 5), F.pad(x, (left, right, top, bottom), value=5)
    scale = tuple(
        draw(st.sampled_from([0.6, 1.0, 1.5, 2.0] if side > 3 else [2.0]))
        for side in (height, width)
    )
    return ff.Resample(scale), bilinear(floating, scale)


@pytest.mark.slow
@given(st.data())
def test_ops_apply_in_any_order(executor, data):
    for _ in range(4):
        array = noise(
            (3, *data.draw(st.sampled_from([(), (2,)])), 9, 11),
            data.draw(st.sampled_from(["int16", "float32"])),
        )
        expected, ops = tensor_of(array), []
        for _ in range(data.draw(st.integers(1, 6))):
            op, expected = _random_op(data.draw, expected)
            ops.append(op)
        assert_near(actual := converted(array, *ops, **executor), expected)
        if executor["device"] != "cpu":
            assert_same(actual, converted(array, *ops))


def test_atoms_are_sorted_selected_repeated_and_summed(executor, tmp_path):
    types = np.array([1, 0, 2, 0, 1, 0, 2])
    stored = write_system(
        tmp_path / "s", types, atom_dipole=6, atom_pref=7, hessian=441, atom_dos=35
    )
    order = np.argsort(types, kind="stable")
    fields = [
        ff.Label("atom_dipole", 3, atomic=True, type_sel=[1], output_natoms_for_type_sel=True),
        ff.Label("atom_pref", 1, atomic=True, repeat=3),
        ff.Label("atom_dos", 5, atomic=True, type_sel=[0, 2]),
        ff.Label("dos", 5, reduce="atom_dos"),
        ff.Label("absent", 2, atomic=True, default=[1, 2], repeat=2),
        "hessian",
    ]
    batch = load(ff.open_deepmd(tmp_path / "s", fields=fields), **executor)
    wide = {key: array.astype(np.float64) for key, array in stored.items()}
    dipole = np.zeros((3, 7, 3))
    dipole[:, types == 1] = wide["atom_dipole"].reshape(3, 2, 3)
    dos = wide["atom_dos"].reshape(3, 7, 5)[:, order[types[order] != 1]]
    assert_same(batch["coord"], wide["coord"].reshape(3, 7, 3)[:, order])
    assert_same(batch["atom_dipole"], dipole[:, order])
    assert_same(batch["atom_pref"], wide["atom_pref"][:, order, None].repeat(3, axis=2))
    assert_same(batch["atom_dos"], dos)
    assert_same(batch["dos"], dos.sum(axis=1))
    assert_same(batch["absent"], np.broadcast_to([1.0, 1, 2, 2], (3, 7, 4)))
    assert_same(
        batch["hessian"],
        wide["hessian"].reshape(3, 7, 3, 7, 3)[:, order][:, :, :, order].reshape(3, -1),
    )


def _mixed(tmp_path, types):
    """Write and open a DeePMD system whose frames each have their own atom types."""
    write_system(tmp_path / "s", [0] * types.shape[1], frames=[len(types)], type_map=["H", "O"])
    saved(tmp_path / "s/set.000/real_atom_types.npy", types)
    return ff.open_deepmd(tmp_path / "s", type_map=["O", "C", "H"])


@pytest.mark.parametrize("dtype", ["int64", ">i2", "float64"])
def test_mixed_types_are_translated_and_counted(executor, tmp_path, dtype):
    batch = load(_mixed(tmp_path, np.array([[0, 1, 1, -1], [0, 0, -1, -1]], dtype)), **executor)
    assert_same(batch["atype"], np.array([[2, 0, 0, -1], [2, 2, -1, -1]], np.int32))
    assert_same(batch["real_natoms_vec"], np.array([[4, 4, 2, 0, 1], [4, 4, 0, 0, 2]], np.int32))


@pytest.mark.parametrize("bad", [2, -2, 2**40, 2**32, 0.5, np.nan])
def test_a_bad_type_is_an_error_and_never_an_address(executor, tmp_path, bad):
    dataset = _mixed(tmp_path, np.array([[0, 1], [1, 1], [1, bad]]))
    with pytest.raises(ff.DataError, match=r"(?s)[Ff]rame 2.*real_atom_types.npy"):
        load(dataset, **executor)
    assert load(dataset, [1, 0], **executor)["atype"].tolist() == [[0, 0], [2, 0]]


def test_padding_and_packing(executor):
    values = [noise((n, 2), "int16", seed=n) for n in (3, 0, 50, 1)]
    dataset = ff.from_reader([{"x": x} for x in values])
    padded, packed = (load(dataset, collate=mode, **executor) for mode in ("pad", "pack"))
    assert_same(
        padded["x"], torch.nn.utils.rnn.pad_sequence(list(map(tensor_of, values)), batch_first=True)
    )
    assert_same(padded["x_mask"], np.arange(50) < np.array([[3], [0], [50], [1]]))
    assert_same(packed["x"], np.concatenate(values))
    assert packed["x_ptr"].tolist() == [0, 3, 3, 53, 54]


def test_random_values_are_the_same_on_every_executor(executor):
    dataset = ff.synthetic(2**40, {"x": (3, 11)}, seed=7)
    indices = [0, 5, 2**40 - 1]
    assert_same(
        load(dataset, indices, **executor)["x"], torch.stack([dataset[i]["x"] for i in indices])
    )
