"""Numba's set-up, and the records and primitives that compiled code is made of."""
