"""The first-use checks, on the PTX that NVRTC makes of each kernel, run on the host."""

import re

import pytest

from framefeed.base.dtypes import Element
from framefeed.devices.cuda import decoding, device, executor, known, neighbors
from framefeed.devices.cuda.compiler import KERNELS, compile_variant
from framefeed.devices.cuda.first_use import WrongBytesError
from framefeed.ops.stages import Variant
from tests.simulation import kernels, ptx

pytestmark = [pytest.mark.extras, pytest.mark.slow]


def variant_of(text):
    """Return the variant for a kernel's name and its source, work, target and unpacked types."""
    kernel, source, *types = text.split()
    return Variant(kernel, Element(source.lstrip(">"), source[0] == ">"), *types)


SCALING = variant_of("image uint16 float32 float32")
WIDENING = variant_of("rows float32 float64 float64")
VARIANTS = [
    known.BYTE_COPY.variant,
    WIDENING,
    variant_of("rows >uint32 uint32 uint32"),
    variant_of("rows >float64 float16 float16"),
    variant_of("rows float32 int16 int16"),
    variant_of("rows float64 uint64 uint64"),
    variant_of("rows int64 bfloat16 bfloat16"),
    variant_of("rows float8_e4m3fn float32 float32"),
    variant_of("rows float16 bool bool"),
    variant_of("rows >complex128 complex64 complex64"),
    SCALING,
    variant_of("image uint8 float32 bfloat16"),
    variant_of("image >float64 float64 float64"),
    variant_of("image complex64 complex64 complex64"),
    variant_of("image int16 int16 int16"),
    variant_of("bins uint16 int32 int32"),
    variant_of("bins >int16 float64 float64"),
    variant_of("rows >int16 float32 float32 float64"),
    variant_of("image int16 float32 float32 float32"),
    variant_of("bins uint8 float64 float64 float64"),
    variant_of("types int64 float64 int32"),
    variant_of("types float32 float64 int32"),
    variant_of("sums float32 float64 float64"),
    variant_of("random float32 float32 float32"),
    variant_of("box_copy uint16 uint16 uint16"),
    neighbors.VARIANT,
    *map(decoding.bitshuffle_variant, decoding.ELEMENT_SIZES),
    decoding.TILES_VARIANT,
]


@pytest.fixture
def check(simulated, monkeypatch):
    """Return a function that runs a variant's first-use check on its PTX, or on `edited` PTX."""

    def run(variant, edited=None):
        texts = {variant: edited} if edited else {}
        monkeypatch.setattr(
            kernels, "build", lambda v: ptx.build(str(v), texts.get(v) or ptx_of(v))
        )
        if variant == neighbors.VARIANT:
            neighbors.verify_search(device.Device(0))
        elif variant.kernel in ("bitshuffle", "tiles"):
            executor.verify_decoding(variant.source.size, 0)
        else:
            executor.verify(known.for_kernel(variant), 0)

    return run


def ptx_of(variant):
    """Return the PTX for an H100."""
    return compile_variant(variant, 90).ptx


def planted(variant, pattern, replacement):
    """Return a variant's PTX, with every match of `pattern` replaced."""
    text, count = re.subn(pattern, replacement, ptx_of(variant))
    assert count, f"{variant} has no {pattern}"
    return text


def test_every_kernel_is_checked():
    assert {v.kernel for v in VARIANTS} == {path.stem for path in KERNELS.glob("*.cu")}


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_ptx_passes_its_first_use_check(check, simulated, variant):
    check(variant)
    assert variant in {launched for launched, _ in simulated.launches}


@pytest.mark.parametrize(
    ("variant", "right", "wrong"),
    [(SCALING, "add.rn.f32", "sub.rn.f32"), (neighbors.VARIANT, "setp.lt.f64", "setp.gt.f64")],
    ids=str,
)
def test_a_wrong_instruction_fails_the_check(check, variant, right, wrong):
    with pytest.raises(WrongBytesError):
        check(variant, planted(variant, right, wrong))


@pytest.mark.parametrize("element_bytes", decoding.ELEMENT_SIZES)
def test_removing_any_barrier_fails_the_check(check, element_bytes):
    variant = decoding.bitshuffle_variant(element_bytes)
    text = ptx_of(variant)
    barriers = list(re.finditer(r"bar\.warp\.sync.*;", text))
    assert barriers
    for barrier in barriers:
        with pytest.raises(WrongBytesError, match="came out wrong"):
            check(variant, text[: barrier.start()] + text[barrier.end() :])


def test_a_misaligned_load_fails_the_check_even_if_its_value_is_unused(check):
    spare = r"\g<0> { .reg .b32 %spare; ld.u32 %spare, [\1+2]; }"
    with pytest.raises(kernels.KernelFault, match="4 bytes in line .* is misaligned"):
        check(WIDENING, planted(WIDENING, r"ld\.v2\.f32.*\[(%rd\d+)\];", spare))


@pytest.mark.parametrize(
    ("wrong", "message"), [("mul.f32", "may fuse"), ("mul.rn.ftz.f32", "flushes")]
)
def test_arithmetic_that_may_differ_from_the_cpus_fails_the_check(check, wrong, message):
    with pytest.raises(ptx.RefusedPtx, match=message):
        check(SCALING, planted(SCALING, "mul.rn.f32", wrong))
