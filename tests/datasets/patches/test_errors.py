"""What `open_patches` refuses, and how it says so."""

import numpy as np
import pytest

import framefeed as ff
from tests.support import saved

RAGGED = ff.Ragged(np.zeros(9), [0, 4, 9])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, shape in {"a": (6, 8, 3), "b": (6, 7, 3), "c": (6, 8, 2), "row": (6,)}.items():
        saved(tmp_path / f"{name}.npy", np.zeros(shape))


@pytest.mark.parametrize(
    ("source", "shape", "options", "message"),
    [
        ("a.npy", (2, 9), {}, r"spans 9 .* axis 1 of .*a\.npy has the length 8\.$"),
        ("[ab].npy", ([0, 6],), {}, r"spans 7 .* axis 0 of .*a\.npy .* 1 other files"),
        ("a.npy", (3,), {"select": np.s_[4:]}, r"axis 0 of .*a\.npy has the length 2 after select"),
        ("a.npy", (1, 1, 1, 1), {}, r"axis 3, but .*a\.npy has only the axes \(6, 8, 3\)"),
        ("a.npy", (2, 2), {"at": [[0, 0], [4, 7]]}, r"\(4, 7\), in row 1 .* axis 1 of .*a\.npy"),
        ("a.npy", (2, 2), {"at": [[-1, 0]]}, r"takes -1:1, but axis 0 of .*a\.npy"),
        ("a.npy", (2, None), {"at": [[0, 1]]}, r"axis 1 of .*a\.npy"),
        ("[ab].npy", (2, 2), {"at": [[0, 6]]}, r"axis 1 of .*b\.npy"),
        ("a.npy", (2,), {"select": np.s_[:, [0, 8]]}, r"index 8, but axis 1 of .*a\.npy"),
        ("a.npy", (2,), {"select": np.s_[..., -4]}, r"index -4, but axis 2 of .*a\.npy"),
        ("a.npy", (2,), {"select": np.s_[:, 8:]}, r"nothing of axis 1 of .*a\.npy"),
        ("a.npy", (2,), {"select": [True, False]}, r"mask of 2 .* axis 0 of .*a\.npy"),
        ("row.npy", (2,), {"select": np.s_[:, :]}, r"axis 1, but .*row\.npy"),
        (
            {"x": "a.npy", "y": "b.npy"},
            (2, 2),
            {},
            r"axis 1: 'x' \(.*a\.npy\) .* 8, .*b\.npy\) has 7",
        ),
        ({"x": "a.npy", "y": "row.npy"}, (2, 2), {}, r"axis 1, but .*row\.npy"),
        ({"x": "[ab].npy", "y": "a.npy"}, (2,), {}, r"'x' has 2 files.* 'y' has 1, from .*a\.npy"),
        ({"x": "a.npy", "y": np.zeros((8, 3))}, (2,), {}, r"axis 0: .* 'y' lacks an axis"),
        ("[ac].npy", (2, 2), {}, r"a\.npy .*c\.npy .* along axis 2"),
        (RAGGED, (6,), {}, r"longest sequence along axis 0 of .* has 5"),
        (RAGGED, (2,), {"at": [4, 3]}, r"takes 3:5, but its sequence along axis 0 .* ends at 4"),
        (RAGGED, (2,), {"select": np.s_[:4]}, "sequences or rows"),
        ({"x": RAGGED, "y": ff.Ragged(np.zeros(9), [0, 5, 9])}, (2,), {}, "different offsets"),
        (ff.Ragged(np.zeros(9), [0, 12, 9]), (2,), {}, "fall from 12 to 9"),
    ],
)
def test_a_misfit_names_the_file_and_the_axis(source, shape, options, message):
    with pytest.raises(ff.DataError, match=message):
        ff.open_patches(source, shape, **options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"shape": ()}, ValueError, "at least one axis"),
        ({"shape": [0, 2, 4]}, ValueError, "offsets are a list inside the shape"),
        ({"shape": (2, -1)}, ValueError, "axis 1 is -1"),
        ({"shape": (2.0,)}, TypeError, "whole number"),
        ({"shape": ([0, 2, 2],)}, ValueError, "rising"),
        ({"shape": ([-1, 0],)}, ValueError, "negative"),
        ({"shape": ([],)}, ValueError, "rising"),
        ({"shape": (2**70,)}, ValueError, "limit"),
        ({"step": 0}, ValueError, "at least 1"),
        ({"step": (1, 1, 1)}, ValueError, "each of the 2 entries"),
        ({"step": 2, "at": [[0, 0]]}, ValueError, "does not go with a step"),
        ({"at": [0, 0]}, ValueError, r"shape \(N, 2\)"),
        ({"shape": (2,), "at": [[3, 1]]}, ValueError, r"shape \(N, 1\)"),
        ({"step": (1, None)}, TypeError, "whole number"),
        ({"at": [[0, 0], [1]]}, ValueError, "unequal length"),
        ({"at": [[0.0, 1.0]]}, TypeError, "whole numbers"),
        ({"at": np.array([[2**64 - 1, 0]], "u8")}, ValueError, "limit"),
        ({"at": [[[0, 0]], [[0, 0]]]}, ValueError, "2 files, but there are 1"),
        ({"select": {"frame": 0}}, ValueError, "unknown field 'frame'"),
        ({"select": np.s_[:, None]}, TypeError, "adds no axes"),
        ({"select": np.s_[..., 0, ...]}, ValueError, "one ellipsis"),
        ({"select": np.s_[::0]}, ValueError, "cannot be 0"),
        ({"select": np.s_[:2.5]}, TypeError, "whole number"),
        ({"select": [[0, 1]]}, ValueError, "flat"),
        ({"source": {}}, ValueError, "at least one field"),
        ({"source": {"patch_start": "a.npy"}}, ValueError, "every patch has that key"),
        ({"source": RAGGED, "shape": (None,)}, ValueError, "open_frames"),
    ],
)
def test_a_bad_argument_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        ff.open_patches(**{"source": "a.npy", "shape": (2, 2), **arguments})
