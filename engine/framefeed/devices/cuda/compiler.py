"""Compile a kernel variant with NVRTC. This needs no GPU and no driver.

CuPy's own compile call needs a driver, and flushes float32 subnormals to zero.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from framefeed.base.optional import require
from framefeed.jit.records import c_declarations
from framefeed.ops.stages import Variant

KERNELS = Path(__file__).parent / "kernels"
ENTRY = "run"


class Compiled(NamedTuple):
    image: bytes
    """A cubin, or PTX for a device that is newer than NVRTC."""
    ptx: str
    log: str


def definitions(variant: Variant) -> list[str]:
    """The compiler options that choose a variant."""
    types = {"SOURCE": variant.source.name, "WORK": variant.work, "TARGET": variant.target}
    options = [
        f"-D{macro}={'boolean' if name == 'bool' else name}" for macro, name in types.items()
    ]
    return [*options, f"-DSWAPPED={int(variant.source.swapped)}"]


def source_of(kernel: str) -> str:
    """A kernel's file, with its headers pasted in."""
    common = (KERNELS / "common.cuh").read_text().replace("#pragma once", "")
    common = common.replace('#include "records.cuh"', c_declarations())
    text = (KERNELS / f"{kernel}.cu").read_text().replace('#include "common.cuh"', "")
    return f'{common}\n#line 1 "{kernel}.cu"\n{text}'


def architectures() -> tuple[int, ...]:
    """The compute capabilities that NVRTC knows, such as 90 for 9.0."""
    nvrtc = require("cupy").cuda.nvrtc
    try:
        return tuple(nvrtc.getSupportedArchs())
    except (RuntimeError, OSError) as error:
        raise ImportError(
            f"CuPy cannot load NVRTC, which compiles the kernels ({error}): pip install "
            "nvidia-cuda-nvrtc-cu12 (CUDA 12) or nvidia-cuda-nvrtc (CUDA 13)."
        ) from error


@cache
def compile_variant(variant: Variant, architecture: int) -> Compiled:
    nvrtc = require("cupy").cuda.nvrtc
    known = architectures()
    native = architecture in known
    usable = [number for number in known if number <= architecture]
    if not usable:
        raise RuntimeError(
            f"This GPU has compute capability {architecture / 10}, but the installed NVRTC starts "
            f"at {min(known) / 10}. Install the CuPy build for an older CUDA."
        )
    options = [
        f"--gpu-architecture={'sm' if native else 'compute'}_{max(usable)}",
        "--std=c++17",
        "--fmad=false",  # As on the CPU, so that both give the same bits.
        "--ptxas-options=-v",
        *definitions(variant),
    ]
    program = nvrtc.createProgram(source_of(variant.kernel), f"{variant.kernel}.cu", [], [])
    try:
        try:
            nvrtc.compileProgram(program, options)
        except nvrtc.NVRTCError as error:
            raise RuntimeError(
                f"{variant} did not compile:\n{nvrtc.getProgramLog(program)}"
            ) from error
        ptx = nvrtc.getPTX(program)
        ptx = (ptx if isinstance(ptx, str) else ptx.decode()).rstrip("\0")
        # CuPy drops the last byte of a cubin, a zero, as if it ended a string.
        image = (nvrtc.getCUBIN(program) if native else ptx.encode()) + b"\0"
        return Compiled(image, ptx, nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)
