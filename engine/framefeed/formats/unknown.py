"""What to tell the user about a file that no format reads."""

import json
import re

_ATOMISTIC = r"\.((ext|e)?xyz(\.(gz|bz2|xz))?|traj|aselmdb|mdb)$"
_OTHER_FILES = {
    b"PK\x03\x04": "a zip archive (npz, or a file from torch.save)",
    b"\x89HDF": "an HDF5 file",
    **{bytes([0x80, n]): "a Python pickle, which is never loaded" for n in range(2, 6)},
    b"\x1f\x8b": "gzip-compressed; unpack it first",
    b"BZh": "bzip2-compressed; unpack it first",
    b"\xfd7zXZ": "xz-compressed; unpack it first",
    **dict.fromkeys([b"II*\0", b"MM\0*"], "a TIFF image, which ff.open_frames reads"),
    b"SQLite format 3": "an SQLite database; if ASE wrote it, ff.open_atoms reads it",
    b"MQ1,": "a Merlin detector file, which ff.open_frames reads",
    b"HDR,": "the header of a Merlin acquisition; pass the .mib file beside it",
    b"MATLAB 5": "a MATLAB file older than 7.3; save it with -v7.3, or use scipy.io.loadmat",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with git lfs pull",
}


def diagnosis(name: str, lead: bytes) -> str:
    """What the file that starts with `lead` seems to be, and what to do about it."""
    if re.search(_ATOMISTIC, name, re.IGNORECASE):
        return "it is an atomistic text or record format, which ff.open_atoms reads"
    for magic, kind in _OTHER_FILES.items():
        if lead.startswith(magic):
            return f"it is {kind}"
    if _is_text(lead):
        return f"it is text, starting with {lead[:16]!r}. If it is a table, pass np.loadtxt(path)"
    # Folders and DeePMD sets, whose files have this suffix, take no ff.Raw.
    advice = "" if name.endswith(".npy") else ". For a binary file with no header, use ff.Raw"
    if name.lower().endswith(".raw"):
        advice += "; for an EMPAD scan, pass the .xml file beside it"
    return f"it starts with {lead[:8]!r}{advice}"


def text_of(content: bytes) -> str:
    return content.decode(json.detect_encoding(content), errors="replace")


def _is_text(lead: bytes) -> bool:
    text = text_of(lead)
    words = text.split()
    # Small 16-bit counts look like one long word of UTF-16.
    if b"\0" in lead and len(words) < 2 and lead[:2] not in (b"\xff\xfe", b"\xfe\xff"):
        return False
    return "".join(words).isprintable() and 5 * text.count("\ufffd") <= len(text)
