"""No bytes make the GPU's decoder leave its buffers, or differ from the CPU's.

test_sanitizers.py runs the simulated cases again under AddressSanitizer and UBSan.
"""

import ctypes
import struct
from collections import Counter

import numpy as np
import pytest

import framefeed as ff
from framefeed.base.dtypes import address_of
from framefeed.devices.cuda.decoding import ELEMENT_SIZES, bitshuffle_variant
from framefeed.devices.cuda.known import encode_block
from framefeed.devices.cuda.launch import WARP
from framefeed.devices.cuda.stretches import WAVE, list_stretches, most_stretches
from framefeed.formats.blocks import loops as host_loops
from framefeed.formats.blocks.codecs import Codec, codec_steps
from framefeed.jit.records import AXIS, BITSHUFFLE, BLOCK, FRAME, STRETCH, make_record
from tests.formats.bitshuffled import read_block, replace_block, write_bitshuffled
from tests.formats.blocks import counts
from tests.simulation import gpu, kernels
from tests.support import assert_same, load

pytestmark = pytest.mark.needs("imagecodecs")

VALUES = counts((3, 37, 83))
WORDS = b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b"\0\0\0\0", b"\0\0\0\x08", b"\x80\0\0\0"


def mutated(stored, rng):
    """Return the bytes with one kind of damage, often near the start, where the header is."""
    at = int(rng.integers(min(len(stored), rng.choice([20, 200, len(stored), len(stored)]))))
    span = int(rng.choice([1, 2, 4, 40]))
    middle, resume = [
        (bytes([stored[at] ^ 1 << rng.integers(8)]), at + 1),
        (bytes([(stored[at] + rng.choice([1, 255, 16, 240])) % 256]), at + 1),
        (rng.bytes(span), at + span),
        (b"\xff" * span, at + span),
        (bytes(span), at + span),
        (WORDS[rng.integers(len(WORDS))], at + 4),
        (rng.bytes(span), at),
        (b"", at + span),
        (stored[at : at + 1], len(stored)),
    ][rng.integers(9)]
    return stored[:at] + middle + stored[resume:] or b"\0"


def borderline_block(nbytes, rng):
    """Return a block of one piece whose LZ4 sequences lie on, or just past, the format's limits."""

    def extension(length):
        return (
            b"" if length < 15 else b"\xff" * ((length - 15) // 255) + bytes([(length - 15) % 255])
        )

    def sequence(literals, match=0, offset=None):
        token = bytes([min(literals, 15) << 4 | min(match, 15)])
        rest = b"" if offset is None else struct.pack("<H", offset) + extension(match)
        return token + extension(literals) + rng.bytes(literals) + rest

    piece, done, last = b"", 0, int(rng.integers(9))
    while (left := nbytes - last - done) >= 4:
        literals = min(int(rng.choice([0, 1, 14, 15, 16, 270, left])), left - 4)
        literals = max(literals, 1) if not done and left > 4 else literals
        match = min(int(rng.choice([4, 5, 18, 19, 20, 274, left])), left - literals)
        done += literals
        offsets = [0, done + 1] if rng.random() < 0.03 else [1, 2, 31, 32, 33, done]
        offset = int(rng.choice([n for n in offsets if n <= done + 1]))
        piece, done = piece + sequence(literals, match - 4, offset), done + match
    excess = int(rng.choice([0, 0, 0, 0, 0, 1, -1]))
    piece += sequence(max(nbytes - done + excess, 0), int(rng.choice([0, 15])))
    piece += rng.bytes(int(rng.random() < 0.05))
    return struct.pack(">QII", nbytes, nbytes, len(piece)) + piece


def one_block(stored, nbytes):
    """Return the axes, frames and blocks of a frame of `nbytes` that is this one block."""
    axes = np.array([(1, 1, 1, 0), (nbytes, nbytes, 1, 0)], AXIS)
    return axes, make_record(FRAME), make_record(BLOCK, stop=1, nbytes=len(stored))


def on_the_host(stored, nbytes, size):
    """Return what the CPU's decoder makes of a block, or None if it is damaged."""
    (axes, frames, blocks), room = one_block(stored, nbytes), 2 * nbytes
    source, frame = np.frombuffer(stored, np.uint8), np.empty(nbytes, np.uint8)
    blocks["source"], frames["target"] = address_of(source), address_of(frame)
    settings = make_record(host_loops.SETTINGS, itemsize=1, block_bytes=nbytes, room=room, direct=1)
    steps, scratch = codec_steps([Codec("bitshuffle+lz4", size)]), np.empty(4 * room, np.uint8)
    bad, _ = host_loops.decode(steps, axes, settings, frames, blocks, scratch)
    return frame.tobytes() if bad < 0 else None


def on_the_device(stored, nbytes, size):
    """Return what the kernel makes of a block, or None if it is refused."""
    source = np.frombuffer(stored, np.uint8)
    wave = make_record(WAVE, block_bytes=nbytes, element_bytes=size, itemsize=1)
    wave["on_host"] = address_of(source)
    stretches = np.zeros(most_stretches(nbytes), STRETCH)
    count, _ = list_stretches(wave, *one_block(stored, nbytes), stretches)
    parts = []
    for stretch in stretches[: max(count, 0)]:
        start, stop = stretch["stored"], stretch["stored"] + stretch["stored_bytes"]
        assert 0 <= start <= stop <= len(stored)
        assert stretch["rows"] == stretch["target"] == sum(map(len, parts))
        if (part := run_stretch(stored[start:stop], stretch, size)) is None:
            return None
        parts.append(part)
    return b"".join(parts) if count >= 0 else None


def run_stretch(stored, stretch, size):
    """Run the kernel on one stretch, with allocations of just the sizes that its record states."""
    source, rows, target = map(gpu.Block, (len(stored), *[int(stretch["decoded_bytes"])] * 2))
    ctypes.memmove(source.address, stored, len(stored))
    own, refused = np.array([stretch], STRETCH), np.zeros(1, np.int64)
    own["stored"], own["rows"], own["target"] = source.address, rows.address, target.address
    given = make_record(BITSHUFFLE, count=1, stretches=address_of(own), refused=address_of(refused))
    kernels.build(bitshuffle_variant(size))(1, WARP, [given])
    return None if refused[0] else ctypes.string_at(target.address, target.nbytes)


def verdict(stored, nbytes, size):
    """Assert that the kernel gives the CPU's bytes or none, and say which decoders took them."""
    ours, theirs = on_the_device(stored, nbytes, size), on_the_host(stored, nbytes, size)
    assert ours is None or ours == theirs, stored.hex()
    return "both" if ours else "host" if theirs else "neither"


@pytest.mark.parametrize("size", ELEMENT_SIZES)
def test_the_simulated_kernel_takes_a_mutated_block_only_as_the_cpu_does(size):
    rng, verdicts = np.random.default_rng(size), Counter()
    for elements, piece in (203, 64), (77, 8), (4500 // size + 3, 4096 // size):
        values = rng.poisson(0.3, elements).astype(f"u{size}")
        stored = encode_block(values, piece)
        assert on_the_device(stored, values.nbytes, size) == values.tobytes()
        verdicts.update(verdict(mutated(stored, rng), values.nbytes, size) for _ in range(400))
    assert min(verdicts["both"], verdicts["neither"]) > 100 > verdicts["host"]


def test_the_simulated_kernel_keeps_to_the_limits_of_lz4():
    rng, verdicts = np.random.default_rng(0), Counter()
    for nbytes in rng.choice([8, 16, 24, 64, 320, 1024], 2000).tolist():
        verdicts[verdict(borderline_block(nbytes, rng), nbytes, 1)] += 1
    assert min(verdicts["both"], verdicts["neither"]) > 100 and verdicts["host"]


def outcome(path, **options):
    """Return the frames' bytes, or the error's text."""
    try:
        return load(ff.open_frames(path), [2, 1, 0], **options)["frames"].numpy().tobytes()
    except ff.DataError as error:
        return str(error)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"resident": True}, {"buffer_bytes": 1}], ids=["plain", "resident", "waves"]
)
def test_a_mutated_file_gives_the_cpus_error_or_values(tmp_path, executor, options):
    write_bitshuffled(path := tmp_path / "a.h5", VALUES)
    stored, rng, kinds = read_block(path, 1), np.random.default_rng(0), Counter()
    for _ in range(30):
        replace_block(path, 1, mutated(stored, rng))
        expected = outcome(path)
        assert outcome(path, **executor, **options) == expected
        assert isinstance(expected, bytes) or expected.startswith(f"Frame 1 of {path}")
        kinds[type(expected)] += 1
    assert kinds[bytes] and kinds[str]


def test_an_unfiltered_block_of_the_wrong_size_is_refused(tmp_path, executor):
    write_bitshuffled(path := tmp_path / "a.h5", VALUES)
    replace_block(path, 1, VALUES[1].tobytes()[:-2], filter_mask=1)
    assert outcome(path, **executor).endswith("has the wrong size.")


def test_a_feed_goes_on_after_a_damaged_block(tmp_path, target):
    write_bitshuffled(path := tmp_path / "a.h5", VALUES)
    replace_block(path, 1, read_block(path, 1)[:-20])
    with ff.Feed(ff.open_frames(path), **target) as feed:
        with pytest.raises(ff.DataError, match="Frame 1 of .*a.h5.* fails at bitshuffle.lz4"):
            feed.load_batches([[0, 1]])
        assert_same(feed.load_batches([[2, 0]])[0]["frames"], VALUES[[2, 0]])
