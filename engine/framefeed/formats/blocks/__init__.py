"""Arrays that are stored in blocks, each compressed on its own, whatever their format.

- `array.py`: `BlockArray`, with which a format describes one. A format needs only this and `Codec`.
- `codecs.py`: the codecs, and the step that undoes each. `imagecodecs_symbols.py` finds their C
  functions, and `codec_loops.py` and `shuffles.py` have their compiled code.
- `waves.py`: fetching, caching and decoding the blocks of a chunk, and reporting damage.

Whole frames and boxes each have four files on top of that:

    frames       boxes
    frames.py    box_source.py   The source that a column holds.
    layout.py    box_layout.py   Where the values lie in the blocks.
    reader.py    box_reader.py   Which blocks a chunk needs.
    loops.py     box_loops.py    The compiled loops.

`box_sharing.py` estimates how many blocks neighbouring boxes have in common, and `reuse.py`
whether keeping them pays.
"""
