"""Boxes of arrays whose values are plain bytes: in a file, in memory, or in a deflated stream.

`layout.py` works out which bytes a box takes, and explains the words. `source.py` has the source
that a column names, `reader.py` fetches and gathers a chunk's boxes, and `loops.py` has all that
runs once for each box.
"""
