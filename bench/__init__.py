"""Benchmarks. Each module has `run(folder)`, which checks outputs and yields `Result`s."""
