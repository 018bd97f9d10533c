"""Atomistic data: `open_atoms`, its readers and its cache, and neighbour lists."""
