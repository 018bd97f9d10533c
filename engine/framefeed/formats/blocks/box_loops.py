"""The compiled loops that cut boxes into tiles, and copy those out of their decoded blocks.

`box_reader.py` calls `list_tiles`, `look_up` and `decode` in turn, and owns the memory behind every
address in their records. `box_layout.py` explains tiles.

Along each axis, a box's *entries* are counted in stored order, even where a selection falls or
jumps back. So those in one block are neighbours.

`axes` is always `BOX_AXIS` records, and `cursors` is scratch with a `CURSOR` for each. `origins`
has a row for each of the chunk's boxes, with the stored index from which each axis counts.
"""

from typing import Any

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.formats.blocks.loops import (
    create_contexts,
    destroy_contexts,
    find_stored,
    narrow_to,
    undo_codecs,
)
from framefeed.jit.compiling import compiled, compiled_brief, compiled_inner, inlined
from framefeed.jit.intrinsics import copy_bytes, view
from framefeed.jit.records import AXIS, Records, int64_record

BOX_AXIS = int64_record(
    "count",  # The entries of a box.
    *("block", "stride"),  # As in `AXIS`.
    "apart",  # Whether each entry is a tile of its own.
    "step",  # From one stored entry to the next, or 0 if that varies.
    *("start", "pitch"),  # In the box, the byte of the first entry, and the bytes to the next.
    # Where `step` is 0, two tables take the place of those three:
    "indices",  # The address of each entry's stored index, less the origin.
    "places",  # That of each entry's byte in the box.
    "row",  # The entries from one box's tables to the next box's, or 0 if all have the same.
)
"""One axis of a chunk's boxes."""

TILE = int64_record(
    *("member", "number", "target"),  # Those of its box, as in a `FRAME`.
    "box",  # Its box's position among those of the chunk.
    "entry",  # Its first entry along every axis, as one number in C order.
    "block",  # The number of its block.
    *("inside", "reach"),  # Its first byte in that block, and the bytes from there to its end.
)
"""The part of one box that lies in one block."""

CURSOR = int64_record(
    *("first", "stop"),  # The tile's entries.
    "at",  # The entry that is being copied.
    *("source", "target"),  # That entry's bytes from the tile's first, in block and box.
)
"""Where a loop is along one axis."""

_SHORT_ROW = 8  # A loop over fewer entries costs more than it copies.


@inlined
def _index(axis: Any, box: int, entry: int) -> Any:
    """Return an entry's stored index, less the origin."""
    if axis.step:
        return entry * axis.step
    return view(axis.indices + 8 * (box * axis.row + entry), 1, "int64")[0]


@inlined
def _place(axis: Any, box: int, entry: int) -> Any:
    """Return an entry's byte in its box."""
    if axis.step:
        return axis.start + entry * axis.pitch
    return view(axis.places + 8 * (box * axis.row + entry), 1, "int64")[0]


@compiled_inner
def _tile_stop(axis: Any, box: int, origin: int, first: int) -> Any:
    """Return the entry after the last of the tile that begins at `first`."""
    stop = first + 1
    if axis.apart:
        return stop
    end = ((origin + _index(axis, box, first)) // axis.block + 1) * axis.block - origin
    if axis.step:
        return min(-(-end // axis.step), axis.count)
    while stop < axis.count and _index(axis, box, stop) < end:
        stop += 1
    return stop


@compiled_brief
def list_tiles(
    members: Records,
    axes: Records,
    itemsize: int,
    boxes: Records,
    origins: Ints,
    cursors: Records,
    tiles: Records,
) -> int:
    """Return how many tiles the boxes have, and write as many of them as `tiles` has room for.

    `boxes` are `FRAME` records. The cursors have to be zero beforehand.
    """
    count = 0
    for box in range(len(boxes)):
        grid = view(members[boxes[box].member].axes, len(axes), AXIS)
        moved = 0
        while moved >= 0:
            entry = block = inside = 0
            reach = itemsize
            for i in range(len(axes)):
                axis, cursor, origin = axes[i], cursors[i], origins[box, i]
                cursor.stop = _tile_stop(axis, box, origin, cursor.first)
                low = origin + _index(axis, box, cursor.first)
                entry = entry * axis.count + cursor.first
                block += low // axis.block * grid[i].step
                inside += low % axis.block * axis.stride
                reach += (origin + _index(axis, box, cursor.stop - 1) - low) * axis.stride
            if count < len(tiles):
                tile, own = tiles[count], boxes[box]
                tile.member, tile.number, tile.target = own.member, own.number, own.target
                tile.box, tile.entry, tile.block = box, entry, block
                tile.inside, tile.reach = inside, reach
            count += 1
            moved = len(axes) - 1
            while moved >= 0 and cursors[moved].stop == axes[moved].count:
                cursors[moved].first = 0
                moved -= 1
            if moved >= 0:
                cursors[moved].first = cursors[moved].stop
    return count


@compiled_brief
def look_up(
    members: Records, settings: Records, tiles: Records, lines: Ints, blocks: Records
) -> None:
    """Fill in a block for each line. The records have to be zero beforehand.

    Line `i` has `tiles[lines[i] : lines[i + 1]]`, which lie in one block, sorted by `inside`.
    """
    for i in range(len(blocks)):
        block = blocks[i]
        block.first, block.stop = lines[i], lines[i + 1]
        first = tiles[block.first]
        find_stored(members[first.member], first.block, block)
        if settings[0].narrow:
            end = 0
            for number in range(block.first, block.stop):
                end = max(end, tiles[number].inside + tiles[number].reach)
            narrow_to(block, settings[0], first.inside, end - first.inside)


@compiled
def decode(
    steps: Records,
    axes: Records,
    settings: Records,
    tiles: Records,
    origins: Ints,
    cursors: Records,
    blocks: Records,
    scratch: Array,
) -> tuple[int, int]:
    """Decode blocks into their boxes, as `loops.decode` does into frames."""
    create_contexts(steps)
    bad = codec = -1
    memory = np.int64(scratch.ctypes.data)
    for i in range(len(blocks)):
        is_sound, codec = _decode_one(
            steps, axes, settings[0], tiles, origins, cursors, blocks[i], memory
        )
        if not is_sound:
            bad = i
            break
    destroy_contexts(steps)
    return bad, codec


@compiled_inner
def _decode_one(
    steps: Records,
    axes: Records,
    settings: Any,
    tiles: Records,
    origins: Ints,
    cursors: Records,
    block: Any,
    scratch: Any,
) -> tuple[bool, int]:
    """Decode one block, and copy each of its tiles.

    Returns whether it is sound, and if not the codec that failed, or -1 if the size is wrong.
    """
    written = block.file >= 0
    skipped = tiles[block.first].inside if settings.narrow else 0
    values = settings.fill
    for i in range(block.first, block.stop):
        tile = tiles[i]
        target = tile.target + _set_cursors(axes, origins, tile, cursors)
        piece, outer = _find_piece(axes, cursors, settings.itemsize, written)
        if written and i == block.first:
            # A block for the cache is decoded in scratch memory, from which tiles come sooner.
            is_direct = piece == settings.block_bytes and not block.kept
            destination = target if is_direct else 0
            values, codec = undo_codecs(steps, settings, block, destination, scratch)
            if not values:
                return False, codec
        inside = tile.inside - skipped if written else 0
        if written and inside + tile.reach > block.nbytes:
            return False, -1
        if outer:
            _copy_tile(axes[:outer], cursors, tile.box, piece, values + inside, written, target)
        elif values + inside != target:
            copy_bytes(target, values + inside, piece)
    return True, -1


@compiled_inner
def _set_cursors(axes: Records, origins: Ints, tile: Any, cursors: Records) -> int:
    """Put the cursors on a tile's first value, and return that value's byte in the box."""
    rest, start = tile.entry, 0
    for i in range(len(axes) - 1, -1, -1):
        cursor = cursors[i]
        rest, first = divmod(rest, axes[i].count)
        cursor.first = cursor.at = first
        cursor.stop = _tile_stop(axes[i], tile.box, origins[tile.box, i], first)
        cursor.source = cursor.target = 0
        start += _place(axes[i], tile.box, first)
    return start


@compiled_inner
def _find_piece(axes: Records, cursors: Records, itemsize: int, written: bool) -> tuple[int, int]:
    """Return the bytes of a tile that lie together in block and box, and the axes that are left."""
    piece = itemsize
    for i in range(len(axes) - 1, -1, -1):
        length = cursors[i].stop - cursors[i].first
        joins = written and axes[i].step * axes[i].stride == piece and axes[i].pitch == piece
        if length > 1 and not joins:
            return piece, i + 1
        piece *= length
    return piece, 0


@compiled_inner
def _copy_tile(
    axes: Records, cursors: Records, box: int, piece: int, source: int, written: bool, target: int
) -> None:
    """Copy a tile's pieces from its block into its box. Both addresses are those of the first.

    Unless the block was `written`, every piece is the one at `source`.
    """
    inner = len(axes) - 1
    for i in range(len(axes) - 2, -1, -1):
        length = cursors[inner].stop - cursors[inner].first
        if length < min(cursors[i].stop - cursors[i].first, _SHORT_ROW):
            inner = i
    while True:
        _copy_row(axes[inner], cursors[inner], box, piece, source, written, target)
        for i in range(len(axes) - 1, -1, -1):
            if i == inner:
                continue
            axis, cursor = axes[i], cursors[i]
            cursor.at = cursor.at + 1 if cursor.at + 1 < cursor.stop else cursor.first
            source -= cursor.source
            target -= cursor.target
            entries = _index(axis, box, cursor.at) - _index(axis, box, cursor.first)
            cursor.source = entries * axis.stride if written else 0
            cursor.target = _place(axis, box, cursor.at) - _place(axis, box, cursor.first)
            source += cursor.source
            target += cursor.target
            if cursor.at != cursor.first:
                break
        else:
            return


@compiled_inner
def _copy_row(
    axis: Any, cursor: Any, box: int, piece: int, source: int, written: bool, target: int
) -> None:
    """Copy a piece for each of a tile's entries along one axis."""
    stride = axis.stride if written else 0
    source -= _index(axis, box, cursor.first) * stride
    target -= _place(axis, box, cursor.first)
    if piece == 1:  # A copy of a constant size is one instruction.
        _copy_pieces(axis, cursor, box, 1, source, stride, target)
    elif piece == 2:
        _copy_pieces(axis, cursor, box, 2, source, stride, target)
    elif piece == 4:
        _copy_pieces(axis, cursor, box, 4, source, stride, target)
    else:
        _copy_pieces(axis, cursor, box, piece, source, stride, target)


@inlined
def _copy_pieces(
    axis: Any, cursor: Any, box: int, piece: int, source: int, stride: int, target: int
) -> None:
    """Do as `_copy_row`, given the addresses from which indices and places count."""
    if axis.step:
        # The record is read once, since the compiler cannot know that the copies leave it alone.
        step, pitch, start = axis.step * stride, axis.pitch, target + axis.start
        for entry in range(cursor.first, cursor.stop):
            copy_bytes(start + entry * pitch, source + entry * step, piece)
    else:
        indices = view(axis.indices + 8 * box * axis.row, axis.count, "int64")
        places = view(axis.places + 8 * box * axis.row, axis.count, "int64")
        for entry in range(cursor.first, cursor.stop):
            copy_bytes(target + places[entry], source + indices[entry] * stride, piece)
