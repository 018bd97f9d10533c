"""Numbers in XYZ text round as `float` rounds them."""

import math
import random
import struct
from decimal import Decimal, localcontext

import numpy as np
import pytest

import framefeed as ff
from tests.datasets.atoms.xyz_support import parsed

EDGES = """
    0 -0 +0.0 -0.0e5 .5 5. -.5E+1 007 0e999999999999999999999 1e-999999999999999999999 1e22 1e23
    9007199254740992 9007199254740993 9007199254740993.0000000000000000000001 18446744073709551616
    9223372036854775808 9999999999999999999 1.7976931348623157e308 1.7976931348623159e308 1e309
    2.2250738585072011e-308 2.2250738585072014e-308 4.9e-324 2.4703282292062327e-324 1e-280 1e280
    2.4703282292062328e-324 nan -NaN +inf -INF Infinity 1.0D+01 -1.2345678901234567890123d-310
"""


def spellings(rng):
    anywhere = struct.unpack("d", rng.randbytes(8))[0]
    usual = rng.uniform(-10, 10) * 10.0 ** rng.randint(-9, 9)
    for value in anywhere, usual, rng.randrange(1 << 52) * 5e-324:
        yield repr(value)
        yield f"{value:.{rng.randint(0, 24)}E}".replace("E", rng.choice("eEdD"))
    yield f"{usual:.{rng.randint(0, 24)}f}"
    yield f"{rng.randrange(10 ** rng.randint(1, 22))}e{rng.randint(-30, 30)}"
    with localcontext(prec=2000):
        for value in filter(math.isfinite, (anywhere, usual, float(rng.randrange(1 << 60)))):
            tie = (Decimal(value) + Decimal(math.nextafter(value, 0))) / 2
            yield from (str(tie), str(tie.next_plus()), f"{tie:.18e}", f"{tie:.17e}")


def test_numbers_have_the_bits_that_float_gives(tmp_path):
    rng = random.Random(0)
    words = [word for _ in range(1000) for word in spellings(rng)] + EDGES.split()
    words.append(f"0.{'0' * 5000}1e5001")
    lines = "".join(f"H 0 0 {word}\n" for word in words)
    listed = [word for word in words if "." in word]
    (frame,) = parsed(tmp_path, f'{len(words)}\nlisted="{" ".join(listed)}"\n{lines}')
    for found, spelled in (frame["positions"][:, 2], words), (frame["listed"], listed):
        expected = np.array([float(word.lower().replace("d", "e")) for word in spelled])
        wrong = np.flatnonzero(found.view(np.int64) != expected.view(np.int64))
        assert [spelled[index] for index in wrong] == []


@pytest.mark.parametrize(
    "word",
    [".", "-", "+-1", "e5", ".e5", "1e", "1e+", "1.2.3", "0x10", "nan(1)", "infinit", ".inf"],
)
def test_what_float_refuses_is_refused(tmp_path, word):
    with pytest.raises(ValueError, match="could not convert"):
        float(word)
    with pytest.raises(ff.DataError, match="line 3: expected a number"):
        parsed(tmp_path, f"1\n\nH 0 0 {word}\n")


def test_whole_numbers_keep_all_64_bits(tmp_path):
    numbers = [0, -1, 2**53 + 1, 2**63 - 1, -(2**63), *(10**n for n in range(19))]
    lines = "".join(f"H 0 0 0 {number}\n" for number in numbers)
    (frame,) = parsed(tmp_path, f"{len(numbers)}\nProperties=species:S:1:pos:R:3:n:I:1\n{lines}")
    assert frame["n"].tolist() == numbers
