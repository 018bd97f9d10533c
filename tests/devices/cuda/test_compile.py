"""The shipped .cu files under NVRTC, and what their PTX and ptxas's report say."""

import re

import numpy as np
import pytest

from framefeed.base.dtypes import NAMES, Element
from framefeed.devices.cuda import compiler
from framefeed.devices.cuda.compiler import ENTRY, KERNELS, architectures, compile_variant
from framefeed.devices.cuda.launch import THREADS, launch_of
from framefeed.ops.stages import Random, Rows, Sum, Types, Variant

pytest.importorskip("cupy")

TYPICAL = [
    Variant("image", Element("uint16"), "float32", "float32"),
    Rows(Element("float32"), "float64").variant,
    Types(Element("int64")).variant,
    Sum(Element("float32"), "float64").variant,
    Random(0).variant,
]


@pytest.fixture(autouse=True)
def uncached(monkeypatch):
    """Where there is a driver NVRTC has a cache, and a hit comes with no report."""
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")


def assert_no_spills(variant, architecture):
    compiled = compile_variant(variant, architecture)
    assert compiled.image.startswith(b"\x7fELF")
    clean = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    assert clean in compiled.log, (variant, architecture, compiled.log)


def test_every_kernel_is_listed():
    assert {v.kernel for v in TYPICAL} == {path.stem for path in KERNELS.glob("*.cu")}


@pytest.mark.parametrize("variant", TYPICAL, ids=str)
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


@pytest.mark.parametrize(
    ("source", "work", "target"),
    [
        ("float32", "float32", "float32"),
        ("float64", "float32", "float16"),
        ("complex128", "complex128", "complex128"),
        ("bool", "bool", "bool"),
    ],
)
def test_images_of_other_types_compile_without_spills(source, work, target):
    assert_no_spills(Variant("image", Element(source, source == "float64"), work, target), 90)


@pytest.mark.parametrize("variant", TYPICAL, ids=str)
def test_launch_arguments_match_the_ptx_signature(variant):
    ptx = compile_variant(variant, 90).ptx
    signature = re.search(rf"\.entry {ENTRY}\((.*?)\)\s*\.maxntid (\d+)", ptx, re.DOTALL)
    bits = [int(n) for n in re.findall(r"\.param \.[usb](\d+)", signature[1])]
    arguments = launch_of(Random(0), 2**47, 2**47, 3, 100, 2**47).arguments
    assert all(isinstance(argument, np.integer) for argument in arguments)
    assert [8 * argument.itemsize for argument in arguments] == bits
    assert (signature[1].count(".param"), int(signature[2])) == (len(bits), THREADS)


@pytest.mark.parametrize("name", ["uint8", "float32", "float64"])
def test_plain_copies_move_16_bytes_at_a_time(name):
    ptx = compile_variant(Rows(Element(name), name).variant, 90).ptx
    for access in ("ld", "st"):
        assert len(re.findall(rf"\b{access}(\.global)?\.(v4\.[ub]32|v2\.[ub]64)", ptx)) >= 4


def test_arithmetic_is_neither_fused_nor_flushed():
    ptx = compile_variant(TYPICAL[0], 90).ptx
    assert "mul.rn.f32" in ptx
    assert not re.search(r"\bfma\.|\.ftz", ptx)


def test_a_newer_gpu_gets_ptx_and_an_older_one_an_error():
    image = compile_variant(TYPICAL[-1], 990).image
    assert f".target sm_{max(architectures())}".encode() in image
    assert image.endswith(b"\0")
    with pytest.raises(RuntimeError, match="compute capability 3.0"):
        compile_variant(TYPICAL[-1], 30)


def test_a_compile_error_shows_the_log():
    with pytest.raises(RuntimeError, match='"nothing" is undefined'):
        compiler.compile_variant(Variant("rows", Element("uint8"), "nothing", "uint8"), 90)
