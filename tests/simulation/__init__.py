"""A simulated GPU, which stands in for framefeed.cuda.device and runs the shipped kernels."""
