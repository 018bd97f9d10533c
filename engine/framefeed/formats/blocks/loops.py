"""The compiled loops that find blocks, decode them, and copy their tiles into frames.

`reader.py` calls `locate`, `look_up` and `decode` in turn, and owns the memory behind every address
in their records. `layout.py` explains lines and tiles. `axes` is always the `AXIS` records of a
frame, `settings` one `SETTINGS` record, `frames` has `FRAME` records and `blocks` has `BLOCK`s.

`box_loops.py` shares the functions that find and decode a single block.
"""

from typing import Any

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.formats.blocks.array import WHOLE_FILE
from framefeed.formats.blocks.codec_loops import FLETCHER32, undo, verify_checksum
from framefeed.jit.compiling import compiled, compiled_brief, compiled_inner, inlined
from framefeed.jit.copying import fence, stream_bytes
from framefeed.jit.intrinsics import call, copy_bytes, view
from framefeed.jit.records import AXIS, Records, int64_record

MEMBER = int64_record(
    *("axes", "axis_count"),  # The address and number of its `AXIS` records.
    "blocks",  # The number of blocks in its `BlockTable`.
    *(
        "numbers",
        "offsets",
        "sizes",
        "file_ids",
        "skipped",
    ),  # The addresses of that table's arrays.
    "first_file",  # The number of its first file, among those of all members.
)
"""One of the arrays that a reader reads."""

SETTINGS = int64_record(
    *("itemsize", "block_bytes", "short_edges"),  # As in `TileLayout`.
    "room",  # The bytes that hold a block at any step between stored and decoded.
    "fill",  # The address of the fill value.
    "narrow",  # Whether tiles are read without the rest of their block.
    # Only for whole frames:
    *("tiles", "tile_bytes"),  # As in `TileLayout`.
    "direct",  # Whether a whole block is a stretch of one frame.
)
"""What is the same for all of a reader's blocks."""

_LEAST_STREAMED_BYTES = 1 << 16  # Larger blocks would push those in use out of the CPU's cache.

DECODED = -1
"""The `skipped` of a block that is decoded already. All its bits are set, so every codec is."""
WRONG_SIZE = -1
"""The `nbytes` of a block that is read in part, and is not stored in as many bytes as it holds."""


@compiled_brief
def locate(members: Records, frames: Records) -> None:
    """Set each frame's `first_block` and `inside`, from its `member` and `number`."""
    for i in range(len(frames)):
        frame = frames[i]
        member = members[frame.member]
        counting = view(member.axes, member.axis_count, AXIS)
        rest = frame.number
        frame.first_block = frame.inside = 0
        for axis in range(len(counting) - 1, -1, -1):
            rest, index = divmod(rest, counting[axis].side)
            frame.first_block += index // counting[axis].block * counting[axis].step
            frame.inside += index % counting[axis].block * counting[axis].stride


@compiled_brief
def look_up(
    members: Records,
    axes: Records,
    settings: Records,
    frames: Records,
    lines: Ints,
    start: int,
    blocks: Records,
) -> None:
    """Fill in `blocks` with the tiles of all lines, from the `start`th tile on.

    Line `i` holds `frames[lines[i] : lines[i + 1]]`. The records have to be zero beforehand.
    """
    for i in range(len(blocks)):
        block = blocks[i]
        line, block.tile = divmod(start + i, settings[0].tiles)
        block.first, block.stop = lines[line], lines[line + 1]
        frame = frames[block.first]
        member = members[frame.member]
        number = frame.first_block
        rest = block.tile
        for axis in range(len(axes) - 1, -1, -1):
            rest, index = divmod(rest, -(-axes[axis].side // axes[axis].block))
            number += index * axes[axis].step
        find_stored(member, number, block)
        if settings[0].narrow:
            narrow_to(block, settings[0], frame.inside, settings[0].tile_bytes)


@compiled_inner
def find_stored(member: Any, number: int, block: Any) -> None:
    """Fill in where a member's block with this number is stored."""
    at = _find_block(view(member.numbers, member.blocks, "int64"), number)
    block.number = number
    block.file = -1
    if at >= 0:
        block.file = member.first_file + view(member.file_ids, at + 1, "uint32")[at]
        block.offset = view(member.offsets, at + 1, "int64")[at]
        block.nbytes = view(member.sizes, at + 1, "uint32")[at]
        block.skipped = view(member.skipped, at + 1, "uint32")[at]


@compiled_inner
def narrow_to(block: Any, settings: Any, start: int, nbytes: int) -> None:
    """Have only `nbytes` of an uncompressed block read, from its byte `start`."""
    if block.file >= 0 and block.offset < 1 << 62:  # A damaged offset must not overflow.
        is_whole = block.nbytes in (settings.block_bytes, WHOLE_FILE)
        block.offset += start
        block.nbytes = min(block.nbytes - start, nbytes)
        if not (is_whole or settings.short_edges):
            block.nbytes = WRONG_SIZE


@compiled_inner
def _find_block(numbers: Ints, number: int) -> int:
    """Return the index of a block among the sorted numbers of those that were written, or -1."""
    if number < len(numbers) and numbers[number] == number:  # As it is if all were written.
        return number
    low, high = 0, len(numbers)
    while low < high:
        middle = (low + high) // 2
        if numbers[middle] < number:
            low = middle + 1
        else:
            high = middle
    return low if low < len(numbers) and numbers[low] == number else -1


@compiled
def decode(
    steps: Records,
    axes: Records,
    settings: Records,
    frames: Records,
    blocks: Records,
    scratch: Array,
) -> tuple[int, int]:
    """Decode blocks into their frames.

    `steps` is this thread's own copy. If there are any, `scratch` has four times `settings.room`:
    two rooms in which codecs take turns to write, and two that are spare for the shuffles.

    Returns the first damaged block or -1, and the codec that failed or -1 if the size is wrong.
    """
    create_contexts(steps)
    bad = codec = -1
    memory = np.int64(scratch.ctypes.data)
    for i in range(len(blocks)):
        is_sound, codec = _decode_one(steps, axes, settings[0], frames, blocks[i], memory)
        if not is_sound:
            bad = i
            break
    destroy_contexts(steps)
    return bad, codec


@compiled_inner
def create_contexts(steps: Records) -> None:
    """Give each codec the state that its library needs."""
    for i in range(len(steps)):
        steps[i].context = call(steps[i].create, (0,)) if steps[i].create else 0


@compiled_inner
def destroy_contexts(steps: Records) -> None:
    """Free what `create_contexts` has made."""
    for i in range(len(steps)):
        if steps[i].context:
            call(steps[i].destroy, (steps[i].context,))


@compiled_inner
def _decode_one(
    steps: Records, axes: Records, settings: Any, frames: Records, block: Any, scratch: Any
) -> tuple[bool, int]:
    """Decode one block, and copy its tile to each frame that wants it.

    Returns whether it is sound, and if not the codec that failed, or -1 if the size is wrong.
    """
    start, reach = tile_span(axes, settings.itemsize, block.tile)
    written = block.file >= 0
    destination = block.kept
    if settings.direct and reach == settings.block_bytes:
        destination = frames[block.first].target + start
    source = settings.fill
    if written:
        source, codec = undo_codecs(steps, settings, block, destination, scratch)
        if not source:
            return False, codec
    for i in range(block.first, block.stop):
        inside = frames[i].inside if written and not settings.narrow else 0
        target = frames[i].target + start
        if written and inside + reach > block.nbytes:
            return False, -1
        if source + inside != target:
            _copy_tile(axes, settings.itemsize, block.tile, source + inside, written, target)
    return True, -1


@compiled_inner
def undo_codecs(
    steps: Records, settings: Any, block: Any, destination: int, scratch: int
) -> tuple[int, int]:
    """Decode a written block, set its `nbytes` to the decoded size, and fill its `kept`.

    To save a copy, the last codec writes to `destination` if it can, unless that is 0.

    Returns the address of the values. For a damaged block that is 0, with the codec that failed or
    -1 if the size is wrong.
    """
    source, nbytes = block.source, block.nbytes
    for i in range(len(steps) - 1, -1, -1):
        if block.skipped >> min(i, 62) & 1:
            continue
        if steps[i].kind >= FLETCHER32:
            nbytes = verify_checksum(steps[i], source, nbytes)
        else:
            target = scratch + settings.room if source == scratch else scratch
            room = settings.room
            if i == 0:
                target = destination if destination else target
                room = settings.block_bytes
            nbytes = undo(steps[i], source, nbytes, target, room, scratch + 2 * settings.room)
            source = target
            if nbytes > room:
                nbytes = -1
        if nbytes <= 0:
            return 0, i
    exact = not (settings.short_edges or settings.narrow)
    if exact and nbytes != settings.block_bytes:
        return 0, -1
    block.nbytes = min(nbytes, settings.block_bytes)
    if block.kept and block.kept != source:
        if block.nbytes >= _LEAST_STREAMED_BYTES:
            stream_bytes(block.kept, source, block.nbytes, source, 0)
            fence()
        else:
            copy_bytes(block.kept, source, block.nbytes)
    return source, -1


@compiled_inner
def _tile_along(axis: Any, tile: int) -> tuple[int, int, int]:
    """Return a tile's number among the earlier axes, and its first index and length on this one."""
    rest, index = divmod(tile, -(-axis.side // axis.block))
    return rest, index * axis.block, min(axis.block, axis.side - index * axis.block)


@compiled_inner
def tile_span(axes: Records, itemsize: int, tile: int) -> tuple[int, int]:
    """Return the byte at which a tile starts in its frame, and how many it spans in the block."""
    start = 0
    reach = itemsize
    pitch = itemsize  # The frame's stride along the axis.
    for i in range(len(axes) - 1, -1, -1):
        tile, first, length = _tile_along(axes[i], tile)
        start += first * pitch
        reach += (length - 1) * axes[i].stride
        pitch *= axes[i].side
    return start, reach


@compiled_inner
def _copy_tile(
    axes: Records, itemsize: int, tile: int, source: int, written: bool, target: int
) -> None:
    """Copy a tile from its block into its frame. Both addresses are those of its first value.

    Unless the block was `written`, every value is the one at `source`. The last two axes make a
    plane, and the tile's planes are counted through the other axes until none is left.
    """
    inner, outer = axes[len(axes) - 1], axes[len(axes) - 2]
    tile, _, width = _tile_along(inner, tile)
    tile, _, rows = _tile_along(outer, tile)
    inner_stride = inner.stride if written else 0
    outer_stride = outer.stride if written else 0
    plane = 0
    while True:
        tile_rest, plane_rest = tile, plane
        row_source, row_target = source, target
        pitch = itemsize * inner.side * outer.side
        for i in range(len(axes) - 3, -1, -1):
            tile_rest, _, length = _tile_along(axes[i], tile_rest)
            plane_rest, index = divmod(plane_rest, length)
            row_source += index * axes[i].stride if written else 0
            row_target += index * pitch
            pitch *= axes[i].side
        if plane_rest:
            return
        for _ in range(rows):
            _copy_row(row_target, row_source, width, inner_stride, itemsize)
            row_source += outer_stride
            row_target += inner.side * itemsize
        plane += 1


@inlined
def _copy_row(target: int, source: int, count: int, stride: int, itemsize: int) -> None:
    """Copy `count` elements that lie `stride` bytes apart, so that they lie together."""
    if stride == itemsize:
        copy_bytes(target, source, count * itemsize)
    elif itemsize == 1:  # A copy of a constant size is one instruction.
        _copy_spaced(target, source, count, stride, 1)
    elif itemsize == 2:
        _copy_spaced(target, source, count, stride, 2)
    elif itemsize == 4:
        _copy_spaced(target, source, count, stride, 4)
    else:
        _copy_spaced(target, source, count, stride, itemsize)


@inlined
def _copy_spaced(target: int, source: int, count: int, stride: int, itemsize: int) -> None:
    """Do as `_copy_row`, one element at a time."""
    for i in range(count):
        copy_bytes(target + i * itemsize, source + i * stride, itemsize)
