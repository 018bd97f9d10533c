"""Compile a kernel variant with NVRTC. This needs no GPU and no driver.

CuPy's own compile call needs a driver, and flushes float32 subnormals to zero.
"""

import re
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from framefeed.base.cache import cache_folder
from framefeed.base.optional import require
from framefeed.jit.records import c_declarations
from framefeed.ops.stages import Variant

KERNELS = Path(__file__).parent / "kernels"
ENTRY = "run"
_INCLUDE = re.compile(r'#include "(.+)"')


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
    text = (KERNELS / f"{kernel}.cu").read_text()
    headers = [_text_of(name) for name in _INCLUDE.findall(text)]
    return "\n".join([*headers, f'#line 1 "{kernel}.cu"', _INCLUDE.sub("", text)])


def _text_of(header: str) -> str:
    text = (KERNELS / header).read_text().replace("#pragma once", "")
    return text.replace('#include "records.cuh"', c_declarations())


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
    """From the disk cache if it is there. A cache that cannot be used only costs a compile."""
    source, options = source_of(variant.kernel), _options(variant, architecture)
    version = require("cupy").cuda.nvrtc.getVersion()
    key = sha256(repr((source, options, version)).encode()).hexdigest()
    unusable = OSError, ValueError, RuntimeError  # The last, for a user with no home directory.
    with suppress(*unusable):
        return _read_entry(cache_folder("cuda") / key)
    compiled = _compile(variant, source, options)
    with suppress(*unusable):
        _write_entry(cache_folder("cuda") / key, compiled)
    return compiled


def _options(variant: Variant, architecture: int) -> list[str]:
    known = architectures()
    usable = [number for number in known if number <= architecture]
    if not usable:
        raise RuntimeError(
            f"This GPU has compute capability {architecture / 10}, but the installed NVRTC starts "
            f"at {min(known) / 10}. Install the CuPy build for an older CUDA."
        )
    return [
        f"--gpu-architecture={'sm' if architecture in known else 'compute'}_{max(usable)}",
        "--std=c++17",
        "--fmad=false",  # As on the CPU, so that both give the same bits.
        "--ptxas-options=-v",
        *definitions(variant),
    ]


def _compile(variant: Variant, source: str, options: list[str]) -> Compiled:
    nvrtc = require("cupy").cuda.nvrtc
    program = nvrtc.createProgram(source, f"{variant.kernel}.cu", [], [])
    try:
        try:
            nvrtc.compileProgram(program, options)
        except nvrtc.NVRTCError as error:
            raise RuntimeError(
                f"{variant} did not compile:\n{nvrtc.getProgramLog(program)}"
            ) from error
        ptx = nvrtc.getPTX(program)
        ptx = (ptx if isinstance(ptx, str) else ptx.decode()).rstrip("\0")
        native = any(option.startswith("--gpu-architecture=sm") for option in options)
        # CuPy drops the last byte of a cubin, a zero, as if it ended a string.
        image = (nvrtc.getCUBIN(program) if native else ptx.encode()) + b"\0"
        return Compiled(image, ptx, nvrtc.getProgramLog(program).rstrip("\0"))
    finally:
        nvrtc.destroyProgram(program)


def _checksum(path: Path, content: bytes) -> bytes:
    return sha256(path.name.encode() + content).hexdigest().encode()


def _read_entry(path: Path) -> Compiled:
    checksum, content = path.read_bytes().split(b"\0", 1)
    if checksum != _checksum(path, content):
        raise ValueError(f"{path} is damaged.")
    ptx, log, image = content.split(b"\0", 2)
    return Compiled(image, ptx.decode(), log.decode())


def _write_entry(path: Path, compiled: Compiled) -> None:
    """The entry appears whole or not at all, as every rank may be writing it at once."""
    content = b"\0".join([compiled.ptx.encode(), compiled.log.encode(), compiled.image])
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        partial.write_bytes(_checksum(path, content) + b"\0" + content)
        partial.replace(path)
