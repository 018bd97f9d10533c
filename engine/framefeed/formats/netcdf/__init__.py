"""Classic NetCDF, in its versions CDF-1, CDF-2 and CDF-5. NetCDF-4 files are HDF5 files.

After the header (`header.py`) come the fixed variables, each in one piece, and then the *records*.
A record has one *slab* of every variable that lies along the unlimited dimension, so such a
variable is an offset and a stride.
"""

from typing import NamedTuple

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.formats.arrays import StoredArray, require_shape
from framefeed.formats.members import COORDINATE_LISTS, choose_member
from framefeed.formats.netcdf.header import (
    SIGNATURES,
    Header,
    Variable,
    damage_error,
    padded,
    read_header,
)
from framefeed.formats.packing import NETCDF_FILLS, PACKING_ATTRIBUTES, Packing, read_packing
from framefeed.formats.wildcards import MemberMatch, match_keys, without_coordinates
from framefeed.storage.file import File

_ATTRIBUTE_NAMES = {*PACKING_ATTRIBUTES, *COORDINATE_LISTS}
_LARGEST_STATED_BYTES = 2**31 - 1  # Writers differ in what they state for a larger slab.
_READ_BYTES = 1 << 20


class _Container(NamedTuple):
    """A file whose header has been found to fit it."""

    file: File
    header: Header
    records: int
    record_bytes: int
    records_end: int
    """The offset at which a further record would start."""

    def shape(self, variable: Variable) -> Shape:
        """Return the shape of a variable."""
        return (self.records, *variable.slab) if variable.has_records else variable.slab

    def shapes(self) -> dict[str, Shape]:
        """Return the shape of each array of numbers, which leaves out text and single numbers."""
        return {
            name: self.shape(variable)
            for name, variable in self.header.variables.items()
            if variable.dimensions and variable.dtype.kind != "S"
        }


def recognises(path: str, head: bytes) -> bool:
    """Return whether the file starts with `CDF` and a known version."""
    return head.startswith(SIGNATURES)


def arrays(path: str, member: str | None) -> list[StoredArray]:
    """Describe the variable that is named, or else the only one that is not a coordinate."""
    container = _read_container(path)
    variables = container.header.variables
    key = (member or "").strip("/")
    if key not in variables:
        key = choose_member(path, key, container.shapes(), _coordinates(container.header))
    variable, name = variables[key], f"{path}#{key}"
    shape = container.shape(variable)
    require_shape(name, shape)
    gap = 0
    if variable.has_records:
        _require_intact_records(name, container, variable)
        _refuse_uncounted_records(path, container, variable)
        if container.records > 1:
            gap = container.record_bytes - variable.slab_bytes
    return [
        StoredArray(
            name,
            shape,
            variable.dtype,
            container.file,
            offset=variable.offset,
            gap=gap,
            packing=_packing(name, variable),
        )
    ]


def members(path: str) -> dict[str, Shape]:
    """Return the shape of each array of numbers, by its name."""
    return _read_container(path).shapes()


def matching_members(path: str, pattern: str) -> list[MemberMatch]:
    """Return the variables that a pattern matches."""
    header = _read_container(path).header
    return without_coordinates(match_keys(path, pattern, header.variables), _coordinates(header))


def _coordinates(header: Header) -> set[str]:
    """Return the names of the axes, and of what the attributes list as coordinates or bounds."""
    names = set(str(header.attributes.get("coordinates", "")).split())
    for name, variable in header.variables.items():
        if variable.dimensions == (name,):
            names.add(name)
        for attribute in COORDINATE_LISTS:
            names |= set(str(variable.attributes.get(attribute, "")).split()) - {name}
    return names


def _packing(name: str, variable: Variable) -> Packing | None:
    """Return how a variable is packed.

    What was never written holds NetCDF's default fill. No float is that by chance, but an integer
    may be, and the file does not say whether its writer filled.
    """
    attributes = variable.attributes
    if variable.dtype.kind == "f":
        attributes = {"_FillValue": NETCDF_FILLS[variable.dtype.name]} | attributes
    return read_packing(name, attributes, variable.dtype)


def _read_container(path: str) -> _Container:
    """Read a file's header, count its records, and check that it has all its values."""
    file = File.stat(path)
    header = read_header(path, file, _ATTRIBUTE_NAMES)
    in_record = {name: each for name, each in header.variables.items() if each.has_records}
    sizes = [variable.slab_bytes for variable in in_record.values()]
    # The slabs of a lone record variable follow each other without padding.
    record_bytes = sizes[0] if len(sizes) == 1 else sum(map(padded, sizes))
    start = min((variable.offset for variable in in_record.values()), default=file.size)
    records = header.records
    if records is None:
        records = _count_records(max(file.size - start, 0), record_bytes)
    container = _Container(file, header, records, record_bytes, start + records * record_bytes)
    _require_sound_layout(path, container)
    _require_all_values(path, container)
    return container


def _count_records(nbytes: int, record_bytes: int) -> int:
    """Return how many records begin in a file's last `nbytes`. The last may be cut short."""
    if not record_bytes:
        return 0
    whole, rest = divmod(nbytes, record_bytes)
    is_padding = nbytes == padded(nbytes - rest)
    return whole + 1 if rest and not is_padding else whole


def _variables_with_values(container: _Container) -> dict[str, Variable]:
    """Return the variables in the order of their offsets, less those that have no records yet."""
    ordered = sorted(container.header.variables.items(), key=lambda item: item[1].offset)
    return {name: each for name, each in ordered if container.records or not each.has_records}


def _require_sound_layout(path: str, container: _Container) -> None:
    """Refuse sizes that disagree with the shapes, and variables that overlap.

    A header has no checksum, so only this shows a damaged length or offset.
    """
    before, end = "the header", container.header.size
    first_record_end = container.records_end - (container.records - 1) * container.record_bytes
    for name, variable in _variables_with_values(container).items():
        nbytes = variable.slab_bytes
        if variable.stated_bytes not in (nbytes, padded(nbytes)):
            if min(nbytes, variable.stated_bytes) < _LARGEST_STATED_BYTES:
                raise damage_error(
                    path,
                    f"it gives {name!r} {variable.stated_bytes:,} bytes for "
                    f"{variable.dtype.name} of shape {variable.slab!s:.200}",
                )
        if variable.offset < end:
            raise damage_error(path, f"the values of {name!r} overlap {before}")
        before, end = f"those of {name!r}", variable.offset + nbytes
        if variable.has_records and end > first_record_end:
            raise damage_error(path, f"the values of {name!r} lie outside their record")


def _require_intact_records(name: str, container: _Container, variable: Variable) -> None:
    """Refuse a record variable if a fixed one lies over any of its later slabs.

    SciPy puts single numbers after the first record, and so over the start of the second.
    """
    for other, fixed in container.header.variables.items():
        if not fixed.has_records and variable.offset < fixed.offset < container.records_end:
            start = (fixed.offset - variable.offset) % container.record_bytes
            end = start + padded(fixed.slab_bytes)
            if start < variable.slab_bytes or end > container.record_bytes:
                raise DataError(
                    f"{name} is damaged: the variable {other!r} was written over some of its "
                    "values, as SciPy does with a single number beside an unlimited dimension. "
                    "Write the file again, with the netCDF4 package."
                )


def _require_all_values(path: str, container: _Container) -> None:
    """Refuse a file that ends before the last value of any variable."""
    for name, variable in _variables_with_values(container).items():
        end = variable.offset + variable.slab_bytes
        if variable.has_records:
            end += (container.records - 1) * container.record_bytes
        if end > container.file.size:
            raise DataError(
                f"{path} is truncated: its NetCDF variable {name!r} of shape "
                f"{container.shape(variable)!s:.200} needs {end:,} bytes, but the file has "
                f"{container.file.size:,}. Copy or write it again."
            )


def _refuse_uncounted_records(path: str, container: _Container, variable: Variable) -> None:
    """Refuse a file that has further slabs of a variable after the records that it counts.

    Only zeros are taken for padding, which the NetCDF library adds to a file that it makes in
    memory. It may also leave garbage there, and nothing tells that from records.
    """
    file = container.file
    held = (file.size - variable.offset - variable.slab_bytes) // container.record_bytes + 1
    if held <= container.records:
        return
    ends = (each.offset + each.slab_bytes for each in _variables_with_values(container).values())
    end = padded(max([container.records_end, *ends]))
    if any(file.read(at, _READ_BYTES).strip(b"\0") for at in range(end, file.size, _READ_BYTES)):
        raise DataError(
            f"{path} has the bytes of {held:,} records, but its NetCDF header counts "
            f"{container.records:,}, as when its writer has not finished. If all were written, put "
            f"that number in the header's numrecs. If the header is right, cut the file to {end:,} "
            "bytes."
        )
