"""The shipped .cu files, built with g++."""

import ctypes
import hashlib
import os
import subprocess
import threading
from functools import cache
from pathlib import Path

import numpy as np

from framefeed.devices.cuda.compiler import definitions, source_of

HOST = Path(__file__).with_name("host_cuda.h")
BUILD = Path(__file__).parents[2] / "build" / "kernels"
SANITIZED = bool(os.environ.get("FRAMEFEED_SANITIZE"))
_FLAGS = ["-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC", "-O1"]
_CHECKS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all", "-O0"]


@cache
def build(variant):
    """A function of (blocks, threads, arguments), with an optional range of blocks to run."""
    options = [*_FLAGS, *(_CHECKS if SANITIZED else []), *definitions(variant)]
    text = HOST.read_text().replace("#include KERNEL_FILE", source_of(variant.kernel)).encode()
    library = (
        BUILD / f"{variant}_{hashlib.sha256(text + str(options).encode()).hexdigest()[:12]}.so"
    )
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        command = ["g++", *options, "-xc++", "-", "-o", partial]
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        subprocess.run(command, input=text, check=True, env=environment)
        partial.replace(library)
    entry = ctypes.CDLL(str(library)).launch

    def launch(blocks, threads, arguments, first=0, stop=None):
        words = [np.uint64(a) if isinstance(a, int) else a for a in arguments]
        values = b"".join(word.tobytes() for word in words)
        entry(blocks, threads, values, first, blocks if stop is None else stop)

    return launch
