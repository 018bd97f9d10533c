"""A simulated GPU, which stands in for devices/cuda/device.py and runs the shipped kernels."""
