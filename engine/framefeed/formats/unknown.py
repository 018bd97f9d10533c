"""What to tell the user about a file that was expected to be an .npy file, and is not.

That is any file that no format recognises, and any in a feature folder or DeePMD set.
"""

import re

ATOMISTIC_SUFFIXES = {
    "XYZ": r"(ext|e)?xyz(\.(gz|bz2|xz))?",
    "aselmdb": "aselmdb|lmdb",
    "ASE trajectory": "traj",
}
"""Patterns for the suffixes that only atomistic files have, by the name of the format.

They are here because this folder cannot import the registry of those formats, in datasets/atoms/.
"""
# A DeePMD LMDB is a folder, whose one file is data.mdb.
_ATOMISTIC_NAME = rf"\.({'|'.join(ATOMISTIC_SUFFIXES.values())}|mdb)$"

_KINDS_BY_SIGNATURE = {
    b"PK\x03\x04": "a zip archive (npz, or a file from torch.save)",
    b"\x89HDF": "an HDF5 file",
    **dict.fromkeys([b"CDF\1", b"CDF\2", b"CDF\5"], "a NetCDF file, which ff.open_frames reads"),
    b"\x0e\x03\x13\x01": "an HDF4 file; convert it to HDF5 with h4toh5",
    b"GRIB": "a GRIB file; convert it to NetCDF-4 or Zarr, as xarray does with cfgrib",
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


def guess_content(name: str, head: bytes) -> str:
    """Return what the file that starts with `head` seems to be, and what to do about it."""
    if re.search(_ATOMISTIC_NAME, name, re.IGNORECASE):
        return "it is an atomistic text or record format, which ff.open_atoms reads"
    for signature, kind in _KINDS_BY_SIGNATURE.items():
        if head.startswith(signature):
            return f"it is {kind}"
    if _is_text(head):
        return f"it is text, starting with {head[:16]!r}. If it is a table, pass np.loadtxt(path)"
    # Folders and DeePMD sets, whose files have this suffix, take no ff.Raw.
    advice = "" if name.endswith(".npy") else ". For a binary file with no header, use ff.Raw"
    if name.lower().endswith(".raw"):
        advice += "; for an EMPAD scan, pass the .xml file beside it"
    return f"it starts with {head[:8]!r}{advice}"


def _is_text(head: bytes) -> bool:
    """Return whether the bytes are printable UTF-8, but for at most a fifth of the characters."""
    text = head.decode("utf-8-sig", errors="replace")
    is_printable = "".join(text.split()).isprintable()
    return is_printable and 5 * text.count("\N{REPLACEMENT CHARACTER}") <= len(text)
