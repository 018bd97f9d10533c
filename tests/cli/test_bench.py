"""`framefeed bench` says when decoding is the limit, and advises only what noise cannot explain."""

import pytest

from framefeed.cli.bench import choose_setting
from tests.cli.test_commands import as_json, framefeed
from tests.formats.blocks import counts, write


@pytest.mark.parametrize("compression", ["gzip", None])
@pytest.mark.slow
def test_bench_says_whether_decoding_is_the_limit(tmp_path, compression):
    options = {"chunks": (1, 64, 64), "compression": compression} if compression else {}
    path = write(tmp_path / "a.h5", counts((64, 64, 64)), **options)
    arguments = "bench", path, "--seconds", 0.06, "--device", "cpu"
    report, text = as_json(*arguments), framefeed(*arguments).stdout
    assert report["decoding_is_the_limit"] == ("Decoding is the limit" in text) == bool(compression)
    assert not compression or report["use"] == {}


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ([[100, 100, 100], [150, 150, 105]], 0),
        ([[100, 140, 100], [150, 150, 150]], 0),
        ([[100, 100, 100], [150, 140, 150], [155, 160, 150]], 1),
        ([[100, 100, 100], [150, 140, 150], [200, 190, 210]], 2),
    ],
)
def test_a_setting_is_advised_only_if_it_wins_every_round_clearly(rates, expected):
    assert choose_setting(rates) == expected
