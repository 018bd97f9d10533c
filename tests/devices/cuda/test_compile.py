"""The shipped .cu files under NVRTC, and what their PTX and ptxas's report say."""

import re
import resource
from unittest import mock

import numpy as np
import pytest

from framefeed.base.dtypes import NAMES, Element
from framefeed.devices.cuda import compiler
from framefeed.devices.cuda.compiler import ENTRY, KERNELS, architectures, compile_variant
from framefeed.devices.cuda.decoding import ELEMENT_SIZES, TILES_VARIANT, bitshuffle_variant
from framefeed.devices.cuda.launch import THREADS, stage_launch
from framefeed.devices.cuda.neighbors import VARIANT as NEIGHBORS
from framefeed.jit.records import BITSHUFFLE, GRID, PLACED, SEARCH, TILES
from framefeed.ops.stages import BoxCopy, Random, Rows, Sum, Types, Variant

pytestmark = pytest.mark.extras

TYPICAL = [
    Variant("image", Element("uint16"), "float32", "float32"),
    Rows(Element("float32"), "float64").variant,
    Types(Element("int64")).variant,
    Sum(Element("float32"), "float64").variant,
    Variant("bins", Element("uint16"), "int32", "int32"),
    Random(0).variant,
    BoxCopy("uint16", 1).variant,
]
DECODERS = [*map(bitshuffle_variant, ELEMENT_SIZES), TILES_VARIANT]
ALL_KINDS = [*TYPICAL, NEIGHBORS, *DECODERS]


@pytest.fixture(autouse=True)
def uncached(monkeypatch, tmp_path):
    """Where there is a driver NVRTC has a cache too, and a hit comes with no report."""
    monkeypatch.setenv("FRAMEFEED_CACHE", str(tmp_path))
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")


def assert_no_spills(variant, architecture):
    """Assert that a variant compiles to a cubin that keeps all its values in registers."""
    compiled = compile_variant(variant, architecture)
    assert compiled.image.startswith(b"\x7fELF")
    clean = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    assert clean in compiled.log, (variant, architecture, compiled.log)


def assert_image_fits(types, architecture, registers):
    """Assert that the image kernel for these types needs at most so many registers."""
    source, work, target = types.split()
    variant = Variant("image", Element(source.lstrip(">"), source[0] == ">"), work, target)
    assert_no_spills(variant, architecture)
    used = re.search(r"Used (\d+) registers", compile_variant(variant, architecture).log)[1]
    assert int(used) <= registers, (types, architecture)


def test_every_kernel_is_listed():
    assert {v.kernel for v in ALL_KINDS} == {p.stem for p in KERNELS.glob("*.cu")}


@pytest.mark.slow
@pytest.mark.parametrize("variant", ALL_KINDS, ids=str)
def test_it_compiles_without_spills_for_every_architecture(variant):
    assert {80, 90} <= set(architectures())
    for architecture in architectures():
        assert_no_spills(variant, architecture)


@pytest.mark.parametrize("name", NAMES)
def test_every_type_compiles_without_spills(name):
    """Each is a source once, byte-swapped, and most are a target too."""
    targets = [n for n in NAMES if "float8" not in n and ("complex" in n) == ("complex" in name)]
    target = targets[(NAMES.index(name) + 1) % len(targets)]
    assert_no_spills(Variant("rows", Element(name, True), target, target), 90)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["uint16", "float32"])
def test_the_usual_images_take_64_registers_on_every_architecture(source):
    for architecture in architectures():
        assert_image_fits(f"{source} float32 float32", architecture, 64)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [90, 120])
@pytest.mark.parametrize(
    ("types", "registers"),
    [
        ("uint8 float32 bfloat16", 64),
        ("bool bool bool", 64),
        (">float64 float32 float16", 80),
        ("float64 float64 float64", 80),
        ("complex64 complex64 complex64", 128),
        ("complex128 complex128 complex128", 128),
    ],
)
def test_images_of_other_types_fit_their_registers(types, registers, architecture):
    assert_image_fits(types, architecture, registers)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [90, 120])
@pytest.mark.parametrize("work", ["int64", "float32", "float64", "complex64", "complex128"])
def test_bins_of_other_types_compile_without_spills(work, architecture):
    source = Element("uint32" if work == "int64" else work, True)
    assert_no_spills(Variant("bins", source, work, work), architecture)


@pytest.mark.parametrize("kernel", ["rows", "image", "bins"])
@pytest.mark.parametrize("real", ["float32", "float64"])
def test_kernels_that_unpack_compile_without_spills(kernel, real):
    assert_no_spills(Variant(kernel, Element("int16"), real, real, real), 90)


@pytest.mark.parametrize("variant", TYPICAL, ids=str)
def test_launch_arguments_match_the_ptx_signature(variant):
    ptx = compile_variant(variant, 90).ptx
    signature = re.search(rf"\.entry {ENTRY}\((.*?)\)\s*\.maxntid (\d+)", ptx, re.DOTALL)
    bits = [int(n) for n in re.findall(r"\.param \.[usb](\d+)", signature[1])]
    arguments = stage_launch(Random(0), 2**47, 2**47, 3, 100, 2**47).arguments
    assert all(isinstance(argument, np.integer) for argument in arguments)
    assert [8 * argument.itemsize for argument in arguments] == bits
    assert (signature[1].count(".param"), int(signature[2])) == (len(bits), THREADS)


@pytest.mark.parametrize("name", ["uint8", "float32", "float64"])
def test_plain_copies_move_16_bytes_at_a_time(name):
    ptx = compile_variant(Rows(Element(name), name).variant, 90).ptx
    for access in ("ld", "st"):
        assert len(re.findall(rf"\b{access}(\.global)?\.(v4\.[ub]32|v2\.[ub]64)", ptx)) >= 4


def test_images_are_written_16_bytes_at_a_time():
    assert re.search(r"\bst(\.global)?\.v4\.[fub]32", compile_variant(TYPICAL[0], 90).ptx)


def test_arithmetic_is_neither_fused_nor_flushed():
    ptx = compile_variant(TYPICAL[0], 90).ptx
    assert "mul.rn.f32" in ptx
    assert not re.search(r"\bfma\.|\.ftz", ptx)


def test_the_neighbour_list_takes_its_record_by_value_and_fuses_nothing():
    assert_no_spills(NEIGHBORS, 90)
    ptx = compile_variant(NEIGHBORS, 90).ptx
    signature = re.search(rf"\.entry {ENTRY}\((.*?)\)", ptx, re.DOTALL)[1]
    kinds = re.findall(r"\.param .*?\.[usb](\d+) \w+(?:\[(\d+)\])?", signature)
    assert kinds == [("8", str(SEARCH.itemsize)), ("64", ""), ("64", "")]
    assert "mul.rn.f64" in ptx and "fma." not in ptx


@pytest.mark.parametrize("variant", DECODERS, ids=str)
def test_a_decoder_takes_one_record_by_value(variant):
    record = TILES if variant == TILES_VARIANT else BITSHUFFLE
    ptx = compile_variant(variant, 90).ptx
    signature = re.search(rf"\.entry {ENTRY}\((.*?)\)", ptx, re.DOTALL)[1]
    assert re.findall(r"\.param .*?\[(\d+)\]", signature) == [str(record.itemsize)]
    assert signature.count(".param") == 1


def test_records_have_the_same_size_in_numpy_and_cuda(afresh, monkeypatch):
    sizes = f"sizeof(Grid) == {GRID.itemsize} && sizeof(Placed) == {PLACED.itemsize}"
    source = compiler.kernel_source("random") + f"static_assert({sizes});"
    monkeypatch.setattr(compiler, "kernel_source", lambda kernel: source)
    assert afresh()[1]


def test_a_newer_gpu_gets_ptx_and_an_older_one_an_error():
    image = compile_variant(TYPICAL[-1], 990).image
    assert f".target sm_{max(architectures())}".encode() in image
    assert image.endswith(b"\0")
    with pytest.raises(RuntimeError, match="compute capability 3.0"):
        compile_variant(TYPICAL[-1], 30)


def test_a_compile_error_shows_the_log():
    with pytest.raises(RuntimeError, match='"nothing" is undefined'):
        compiler.compile_variant(Variant("rows", Element("uint8"), "nothing", "uint8"), 90)


@pytest.fixture
def afresh():
    """Compiles as a new process would. Gives the result, and whether NVRTC had to run."""
    from cupy.cuda import nvrtc

    def compile_afresh(variant=TYPICAL[-1], architecture=90):
        with mock.patch.object(nvrtc, "compileProgram", wraps=nvrtc.compileProgram) as compiling:
            return compile_variant.__wrapped__(variant, architecture), compiling.called

    return compile_afresh


def test_a_later_process_takes_the_kernel_from_the_disk(afresh, tmp_path):
    compiled, ran = afresh()
    assert ran and afresh() == (compiled, False)
    assert [path.parent.name for path in tmp_path.glob("*/*")] == ["cuda"]


def test_the_cache_is_in_the_users_cache_directory_by_default(afresh, tmp_path, monkeypatch):
    monkeypatch.delenv("FRAMEFEED_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    afresh()
    assert len(list(tmp_path.glob("framefeed/cuda/*"))) == 1


def test_another_source_option_or_nvrtc_is_compiled_anew(afresh, monkeypatch):
    afresh()
    assert afresh(architecture=80)[1]
    assert afresh(TYPICAL[-1]._replace(target="float64"))[1]
    monkeypatch.setattr("cupy.cuda.nvrtc.getVersion", lambda: (99, 0))
    assert afresh()[1]
    edited = compiler.kernel_source("random") + "\n"
    monkeypatch.setattr(compiler, "kernel_source", lambda kernel: edited)
    assert afresh()[1]


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-100], lambda b: b[:-1] + b"x", lambda b: bytes(len(b))]
)
def test_a_damaged_entry_is_replaced(afresh, tmp_path, damage):
    compiled, _ = afresh()
    (entry,) = tmp_path.glob("cuda/*")
    entry.write_bytes(damage(entry.read_bytes()))
    again, ran = afresh()
    assert ran and again.image == compiled.image
    assert afresh() == (again, False)


def test_a_cache_that_cannot_be_written_only_costs_a_compile(afresh, tmp_path):
    (tmp_path / "cuda").touch()  # Permissions would not stop root.
    assert afresh()[0].image.startswith(b"\x7fELF")


def test_a_full_cache_only_costs_a_compile_and_keeps_no_part(afresh, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        compiled, _ = afresh()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert compiled.image.startswith(b"\x7fELF")
    assert list((tmp_path / "cuda").iterdir()) == []
