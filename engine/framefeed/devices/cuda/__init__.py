"""The CUDA executor and its kernels. Only `device` makes calls that need a GPU."""
