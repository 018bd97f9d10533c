"""EMPAD acquisitions: an XML file that names a file of bare frames beside it."""

import math
import ntpath
import os
import re
from xml.etree import ElementTree

import numpy as np

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.base.warn import warn
from framefeed.formats.arrays import StoredArray
from framefeed.formats.images import count_in, plain_images, refuse_member
from framefeed.formats.unknown import text_of
from framefeed.read import paths
from framefeed.read.stores import File

FRAME = (128, 128)
FRAME_BYTES = 128 * 128 * 4
GAP = 2 * 128 * 4
"""Two rows follow each frame, and are not pixels."""
STRIDE = FRAME_BYTES + GAP
_MOST_XML_BYTES = 1 << 22


def recognises(path: str, lead: bytes) -> bool:
    return paths.unnumbered(path).lower().endswith(".xml")


def arrays(path: str, member: str | None) -> list[StoredArray]:
    refuse_member(path, member)
    root = _parse(path)
    if "EMPAD2" in root.findtext("sensor/type", "").upper():
        raise _second_generation(path)
    file = _raw_file(path, root)
    scans = _stated_scans(root, file.name)
    if any(math.prod(scan) * FRAME_BYTES == file.size for scan in scans):
        raise _second_generation(path)
    frames, rest = divmod(file.size, STRIDE)
    if rest or not frames:
        raise DataError(
            f"{file.name}, which {path} names, is truncated or not from an EMPAD: it has "
            f"{file.size:,} bytes, and each frame takes {STRIDE:,}."
        )
    scan = next((scan for scan in scans if math.prod(scan) == frames), None)
    if scans and scan is None:
        warn(f"{path} describes a scan of {scans[0]}, but {file.name} holds {frames:,} frames.")
    array = plain_images(path, (frames, *FRAME), np.dtype("<f4"), file, 0, GAP)
    return [array._replace(scan_shape=scan)]


def _second_generation(path: str) -> DataError:
    return DataError(
        f"{path} is from an EMPAD2, whose frames framefeed does not decode. If they have been "
        'calibrated already, open their file with ff.Raw(path, "float32", (128, 128)).'
    )


def _parse(path: str) -> ElementTree.Element:
    file = File.at(path)
    if file.size > _MOST_XML_BYTES:
        raise DataError(
            f"{path} has {file.size:,} bytes, and the limit for an EMPAD's XML file is "
            f"{_MOST_XML_BYTES:,}."
        )
    content = file.read(0, file.size)
    try:
        if "<!ENTITY" in text_of(content):  # They can grow a hundredfold before expat stops them.
            raise ValueError("it defines entities")
        return ElementTree.fromstring(content.lstrip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise DataError(f"{path} cannot be read as XML ({error}).") from None


def _raw_file(path: str, root: ElementTree.Element) -> File:
    """A folder in the name is that of the microscope's computer, so it is left out."""
    entry = root.find("raw_file[@filename]")
    if entry is None:
        raise DataError(f"{path} is not an EMPAD's XML file: it has no <raw_file filename=...>.")
    name = paths.beside(path, ntpath.basename(entry.attrib["filename"].strip()))
    try:
        return File.at(name)
    except OSError as error:
        raise DataError(
            f"{path} keeps its frames in {name}, which cannot be opened: {error.strerror}."
        ) from None


def _stated_scans(root: ElementTree.Element, raw_name: str) -> list[Shape]:
    """Each shape that the metadata gives, the most trusted first. They may disagree."""
    acquired = "scan_parameters[@mode='acquire']/scan_resolution_"
    tags = [("pix_y", "pix_x"), (f"{acquired}y", f"{acquired}x")]
    texts: list[tuple[str | None, ...]] = [tuple(map(root.findtext, pair)) for pair in tags]
    texts += [(y, x) for x, y in re.findall(r"_x(\d+)_y(\d+)", os.path.basename(raw_name))]
    is_series = root.findtext("type", "").strip() == "series"
    texts.insert(0 if is_series else len(texts), (root.findtext("count"),))
    return [scan for scan in (tuple(map(count_in, sides)) for sides in texts) if all(scan)]
