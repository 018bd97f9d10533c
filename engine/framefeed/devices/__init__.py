"""Executors, which run a chunk's plan on the CPU or on a GPU. They know no format."""
