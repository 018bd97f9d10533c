"""Look through an XYZ file for text that ASE, which reads it for MACE, takes otherwise than we do.

Our reader accepts more than ASE's, and the parse cache does not show where it has. This costs a
fraction of a parse, since nothing is converted.
"""

import re
from collections import Counter
from collections.abc import Collection

import numpy as np
from ase.io.formats import open_with_compression

from framefeed.compat.mace_train.internals import NotCovered
from framefeed.datasets.atoms.atom_file import AtomFile
from framefeed.plan.column import frame_slices

_PIECE_BYTES = 1 << 20
# It starts with the equals sign, so that the search passes quickly over the lines of atoms.
_READ_OTHERWISE = re.compile(
    rb"""=(?:
        (?P<case>(?<=(?i:lattice)=)(?<!Lattice=)(?=["'])
            |(?<=(?i:properties)=)(?<!Properties=)(?=\w+:)
            |(?<=\b(?i:pbc)=)(?<!pbc=))
        |(?P<empty>(?:""|'')?[ \t]+[^\s="]+=)
        |(?P<flat>(?<=Lattice=)"[-0. ]+"(?!.*pbc=))
        |(?P<unquoted>(?<=\bpbc=)\w+,?[ \t]+(?i:[tf01]|true|false)\b)
    )""",
    re.VERBOSE,
)
_DIFFERENCES = {
    "case": "spells Lattice, Properties or pbc in a letter case that ASE does not know",
    "empty": "has a key with an empty value, for which ASE takes the next key",
    "flat": "has a Lattice of zeros and no pbc, which ASE takes as periodic",
    "unquoted": "has a pbc with no quotes, of which ASE takes only the first value",
}


def require_same_as_in_ase(file: AtomFile, keys: Collection[str], applies_mask: bool) -> None:
    """Raise `NotCovered` unless ASE reads the same frames from a file.

    Args:
        file: As we have read it.
        keys: Those that MACE looks for.
        applies_mask: Whether MACE asks ASE's calculator for the forces, which obeys `move_mask`.
    """
    # To us, NaN or a key with no value means absent. So count where these keys stand at all.
    with_gaps = {each.key for each in file.keys if each.key in keys and each.mask is not None}
    patterns = {key: _whole_word(key) for key in with_gaps}
    mentions: Counter[str] = Counter()
    lines = last_line = 0
    with open_with_compression(file.name, "rb") as stream:
        while text := stream.read(_PIECE_BYTES) + stream.readline():
            if found := _READ_OTHERWISE.search(text):
                raise NotCovered(f"{file.name} {_DIFFERENCES[str(found.lastgroup)]}")
            if applies_mask and b":move_mask:" in text:
                raise NotCovered(f"{file.name} has fixed atoms, whose forces ASE sets to zero")
            mentions.update({key: len(word.findall(text)) for key, word in patterns.items()})
            lines += int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
            if filled := len(text.rstrip()):  # Blank lines may follow the last frame.
                last_line = lines - text.count(b"\n", filled) + 1
    positions = next(each.column for each in file.keys if each.key == "positions")
    atoms = sum(int(positions.rows(frames).sum()) for frames in frame_slices(file.frames))
    if last_line != atoms + 2 * file.frames:
        raise NotCovered(f"{file.name} has blank lines, at which ASE stops, or VEC lines")
    for key, count in mentions.items():
        if count > sum(each.n_present for each in file.keys if each.key == key):
            raise NotCovered(f"{file.name} has {key!r} with no value or NaN, which MACE would use")


def _whole_word(key: str) -> re.Pattern[bytes]:
    """Return a pattern for a key in a comment line, or in its `Properties`."""
    word = re.escape(key)
    return re.compile(rf"{word}(?<![^\s:]{word})(?![^\s=:])".encode())
