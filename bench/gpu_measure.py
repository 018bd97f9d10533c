"""One measurement of `make gpu-check`: `python -m bench.gpu_measure NAME PATH`.

For `kernels` and `neighbors`, PATH is a folder to write in. For the others it is any large file,
which is only read.
"""

import sys
from pathlib import Path

from bench.gpu_kernels import kernels
from bench.gpu_neighbors import neighbors
from bench.gpu_streaming import cold, crossover, warm
from bench.gpu_training import capture, training

MEASUREMENTS = {
    each.__name__: each for each in (kernels, neighbors, warm, cold, crossover, capture, training)
}

if __name__ == "__main__":
    for line in MEASUREMENTS[sys.argv[1]](Path(sys.argv[2])):
        print(line, flush=True)
