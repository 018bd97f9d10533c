"""The other files and datasets that an HDF5 dataset takes its values from.

HDF5 reads whatever is missing from them as fill values, and says nothing.
"""

import errno
import math
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.formats.hdf5.files import filters_of, h5py, linked_name, node_at, reading, selected
from framefeed.read import paths
from framefeed.read.stores import File

_ORIGIN = "${ORIGIN}"  # To HDF5, the folder of the file that holds the dataset.
_MOST_NESTING = 16
NUMBERS_PAST_THE_END = 100


class Mapped(NamedTuple):
    """A mapping of a virtual dataset, or one repeat of a mapping whose names are patterns."""

    here: Any
    """Its selection in the virtual dataset."""
    there: Any
    number: int | None
    """Which repeat it is, if it is one."""
    path: str
    address: str


@dataclass
class Parts:
    """What one dataset needs, checked to be there and long enough."""

    files: dict[File, None] = field(default_factory=dict)
    sources: dict[tuple[str, str], tuple[str, Shape]] = field(default_factory=dict)
    """Of virtual datasets, by path and address: the name behind any links, and the shape."""
    filters: dict[int, str] = field(default_factory=dict)
    raw_folder: str = ""
    """Where external storage with a relative name was found."""
    virtual_folder: str = ""
    """The working directory, if a source was found only there."""

    def add(self, dataset: Any, name: str, depth: int = 0) -> list[Mapped]:
        """Note what a dataset needs. Gives its mappings, if it is virtual."""
        if depth > _MOST_NESTING:
            raise DataError(
                f"{name} is a virtual dataset that includes itself, or is nested past the limit "
                f"of {_MOST_NESTING}."
            )
        self.files[File.at(dataset.file.filename)] = None
        self.filters |= filters_of(dataset)
        for file, _, folder in external_storage(dataset, name):
            self.files[file] = None
            if not depth:
                self.raw_folder = folder or self.raw_folder
            elif folder == _ORIGIN and _needs_origin(dataset):
                raise DataError(
                    f"{name} keeps its values in {file.name}, which HDF5 does not find through a "
                    f"virtual dataset. Run with HDF5_EXTFILE_PREFIX='{_ORIGIN}' in the environment."
                )
        return [
            self._add_source(dataset, name, mapping, number, wanted, depth)
            for mapping in (dataset.virtual_sources() if dataset.is_virtual else ())
            for number, wanted in _repeats(dataset, mapping)
        ]

    def access(self) -> Any:
        """Settings under which HDF5 finds the same files, whatever the working directory."""
        settings = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        if self.raw_folder:
            settings.set_efile_prefix(os.fsencode(self.raw_folder))
        if self.virtual_folder:
            settings.set_virtual_prefix(os.fsencode(self.virtual_folder))
        return settings

    def _add_source(
        self, dataset: Any, name: str, mapping: Any, number: int | None, wanted: int, depth: int
    ) -> Mapped:
        given = numbered(mapping.file_name, number or 0)
        address = numbered(mapping.dset_name, number or 0)
        path = _find_source(dataset, given)
        if path is None:
            raise FileNotFoundError(errno.ENOENT, f"{name} takes frames from a missing file", given)
        relative = os.path.basename(given) if os.path.isabs(given) else given
        if given != path == paths.absolute(relative) != _under(_ORIGIN, dataset, relative):
            self.virtual_folder = os.getcwd()
        if (path, address) not in self.sources:
            self.files[File.at(path)] = None
            with reading(path) as handle:
                source = _source_at(handle, address, name)
                label = f"{source.file.filename}#{source.name}"
                self.add(source, label, depth + 1)
                self.sources[path, address] = label, source.shape
        label, shape = self.sources[path, address]
        if (held := selected(mapping.src_space, shape)) < wanted:
            raise DataError(
                f"{name} takes {wanted:,} values from {label}, whose shape {shape} holds only "
                f"{held:,} of them. Was it written to its end?"
            )
        return Mapped(mapping.vspace, mapping.src_space, number, path, address)


def _repeats(dataset: Any, mapping: Any) -> list[tuple[int | None, int]]:
    """The number of each of a mapping's sources, and how many values that has to supply.

    A pattern stands for sources numbered from 0. HDF5 stops at the first that is missing.
    """
    if not (is_pattern(mapping.file_name) or is_pattern(mapping.dset_name)):
        return [(None, selected(mapping.vspace, dataset.shape))]
    starts, strides, counts, blocks = mapping.vspace.get_regular_hyperslab()
    axis = counts.index(max(counts))
    length = max(-((starts[axis] - dataset.shape[axis]) // strides[axis]), 1)
    later = range(length, length + NUMBERS_PAST_THE_END)
    last = max((n for n in later if _exists(dataset, mapping, n)), default=length - 1)
    wanted = math.prod(counts[:axis] + counts[axis + 1 :] + blocks)
    return [(number, wanted) for number in range(last + 1)]


def _source_at(handle: Any, address: str, name: str) -> Any:
    source = node_at(handle, address)
    if getattr(source, "shape", None) is None:
        group = handle.get(posixpath.dirname(address) or "/", handle)  # It may be in another file.
        raise DataError(
            f"{name} takes frames from {address} in {group.file.filename}, which lacks it."
        )
    return source


def external_storage(dataset: Any, name: str) -> Iterator[tuple[File, int, str]]:
    """Each raw file that holds values, their offset, and the folder that a relative name is in."""
    left = dataset.size * dataset.id.get_type().get_size()
    for given, offset, size in dataset.external or ():
        if not left:
            return
        prefix = os.environ.get("HDF5_EXTFILE_PREFIX")
        for folder in [prefix] if prefix else [_ORIGIN, os.getcwd()]:
            if paths.exists(path := _under(folder, dataset, given)):
                break
        else:
            raise FileNotFoundError(errno.ENOENT, f"{name} has its values in a missing file", given)
        file, size = File.at(path), min(size, left)
        if file.size < offset + size:
            raise DataError(
                f"{path} has {file.size:,} bytes, but {name} keeps its values there, up to byte "
                f"{offset + size:,}. Was it copied whole?"
            )
        left -= size
        yield file, offset, "" if os.path.isabs(given) else folder


def _needs_origin(dataset: Any) -> bool:
    """Whether HDF5, left alone, would look for raw files elsewhere than beside the dataset."""
    if not paths.is_local(beside := _under(_ORIGIN, dataset, ".")):
        return False
    return "HDF5_EXTFILE_PREFIX" not in os.environ and not os.path.samefile(beside, ".")


def is_pattern(name: str) -> bool:
    return numbered(name, 0) != numbered(name, 1)


def numbered(pattern: str, number: int) -> str:
    return re.sub("%([b%])", lambda match: str(number) if match[1] == "b" else "%", pattern)


def _exists(dataset: Any, mapping: Any, number: int) -> bool:
    path = _find_source(dataset, numbered(mapping.file_name, number))
    if path is None or is_pattern(mapping.file_name):
        return path is not None
    with reading(path) as handle:
        return numbered(mapping.dset_name, number) in handle


def _find_source(dataset: Any, given: str) -> str | None:
    """The file that HDF5 takes for a virtual source, by its order of search."""
    own = paths.absolute(dataset.file.filename)
    if given == ".":
        return own
    if not paths.is_local(own):
        return path if paths.is_file(path := linked_name(own, given)) else None
    if os.path.isabs(given):
        if os.path.exists(given):
            return given
        given = os.path.basename(given)
    prefixes = filter(None, os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep))
    folders = *prefixes, _ORIGIN, os.getcwd(), os.path.dirname(os.path.realpath(own))
    return next(filter(os.path.exists, (_under(f, dataset, given) for f in folders)), None)


def _under(folder: str, dataset: Any, name: str) -> str:
    if not paths.is_local(own := dataset.file.filename):
        return linked_name(own, name)
    origin = os.path.dirname(paths.absolute(own))
    return paths.absolute(os.path.join(folder.replace(_ORIGIN, origin), name))
