"""The CUDA executor, its kernels, and the GPU's neighbour search.

Nothing here is imported until a GPU is to be used.

- executor.py runs a chunk's plan on a lane (lane.py): a stream with its own staging memory.
  routing.py picks the extents that are read directly, control.py uploads the jobs, launch.py sizes
  each launch, and slabs.py allocates the batches.
- decoding.py and stretches.py decode bitshuffle with LZ4.
- neighbors.py makes neighbour lists.
- The self-tests: known.py has small inputs whose results are known, `verify` and its kin in
  executor.py run them, and first_use.py remembers each outcome for the rest of the process.
- compiler.py compiles the files of kernels/. cupy_internals.py has CuPy's undocumented names.
- device.py makes every call here that needs a GPU or its driver, and the tests replace it by a
  simulation. Only counting and choosing GPUs is outside, in loading/gpu_choice.py.
"""
