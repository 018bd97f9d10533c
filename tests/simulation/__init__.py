"""A simulated GPU, which stands in for framefeed.devices.cuda.device and runs the shipped kernels."""
