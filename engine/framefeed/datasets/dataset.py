"""`ff.Dataset`, and the way from one to its `Contents`."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset

from framefeed.base.dtypes import INTEGERS, Array, Ints, dtype_name, torch_dtype
from framefeed.base.errors import DataError, did_you_mean, printable
from framefeed.base.indices import as_array, frame_numbers, selected_frames
from framefeed.base.locks import cached_property
from framefeed.base.redaction import quoted
from framefeed.datasets.contents import Contents, Numbering
from framefeed.datasets.fields import open_fields
from framefeed.datasets.file_order import FileOrder
from framefeed.datasets.host_read import FrameReader
from framefeed.datasets.member_pairs import require_same_matches
from framefeed.datasets.pairing import attached_column, common_axes
from framefeed.datasets.patches.overlap import require_no_overlap
from framefeed.datasets.split_keys import frame_keys
from framefeed.datasets.splitting import split_by_key, split_by_part, split_frames
from framefeed.datasets.texts import strings_at
from framefeed.datasets.whole_pass import kept_frames, read_field
from framefeed.ops import Cast, Op, Scale
from framefeed.storage import paths


class Field(NamedTuple):
    """The type and the shape of a field's frames."""

    dtype: torch.dtype
    shape: tuple[int | None, ...]
    """Of one frame; None for an axis that varies."""


class Part(NamedTuple):
    """A system, file or member of a `concat`. Its frames lie in `range(start, stop)`."""

    name: str
    start: int
    stop: int


class Dataset:
    """A record of where each frame's bytes are, and of what to do with them.

    `ff.open` and the other openers make one; it is not for subclassing. A dataset is immutable, and
    holds no open file. `len(dataset)` is its number of frames, and `dataset[i]` reads one frame, as
    a dict of CPU tensors. To read many, give the dataset to an `ff.Loader` or an `ff.Feed`.

    torch's `Subset` of a dataset, as `random_split` makes, is accepted in its place. A subclass of
    `Subset` with its own `__getitem__` is refused, since the loader would not call that.

    A pickle of a dataset is for sending it to another process, and loads only in the release that
    made it. It holds no keys or signatures, unless `multiprocessing` makes it.

    Example:
        >>> dataset = ff.open_frames({"image": np.ones((10, 4, 4), np.uint8)})
        >>> isinstance(dataset, ff.Dataset), len(dataset), dataset[3]["image"].shape
        (True, 10, torch.Size([4, 4]))
        >>> dataset.fields
        {'image': Field(dtype=torch.uint8, shape=(4, 4))}
    """

    def __init__(self, contents: Contents) -> None:
        if not isinstance(contents, Contents):
            raise TypeError("Datasets are made by ff.open, ff.open_frames and the like.")
        self._contents = contents
        self._reader: FrameReader | None = None  # Made when a frame is first asked for.

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._contents,)

    def __len__(self) -> int:
        return len(self._contents)

    def __repr__(self) -> str:
        parts = self._contents.part_names
        where = parts[0] if len(parts) == 1 else f"{len(parts):,} parts"
        lines = [f"Dataset of {len(self):,} frames from {where}"]
        for name, column in self._contents.columns.items():
            axes = ", ".join("*" if axis is None else str(axis) for axis in column.shape)
            after = f", after {', '.join(column.ops)}" if column.ops else ""
            lines.append(f"  {name}: {column.dtype} ({axes}){after}")
        return "\n".join(map(printable, lines))

    @property
    def fields(self) -> dict[str, Field]:
        """A dict from name to a frame's `(dtype, shape)`, after the ops. A varying axis is None."""
        return {n: Field(torch_dtype(c.dtype), c.shape) for n, c in self._contents.columns.items()}

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """The `(name, start, stop)` of each file, system or dataset that this one was made from.

        After a `subset` that mixes frames from several parts, these ranges can overlap.
        """
        names = self._contents.part_names
        run_starts, run_parts = self._contents.frame_parts
        starts = np.full(len(names), len(self))
        stops = np.zeros(len(names), np.int64)
        np.minimum.at(starts, run_parts, run_starts[:-1])
        np.maximum.at(stops, run_parts, run_starts[1:])
        # A part with no frames gets an empty range, where those before it stop.
        stops = np.where(stops > 0, stops, np.maximum.accumulate(stops))
        return tuple(map(Part, names, np.minimum(starts, stops).tolist(), stops.tolist()))

    @property
    def scan_shape(self) -> tuple[int, ...] | None:
        """The axes that count the frames, in C order, from the array or what its files record.

        It is `(len(self),)` if these are silent or do not fit, and None after a `subset`. See
        docs/formats.md#the-scans-shape.
        """
        if self._contents.numbering is not None:
            return None
        return self._contents.scan_shape or (len(self),)

    @property
    def type_map(self) -> list[str] | None:
        """The name of each atom type, for DeePMD data that has names; otherwise None."""
        return None if self._contents.type_map is None else list(self._contents.type_map)

    @cached_property
    def names(self) -> list[str] | None:
        """The name of each sample, for a feature folder; otherwise None.

        Each use gives the same list, so copy it before you change it.
        """
        return None if self._contents.names is None else list(self._contents.names)

    def metadata(self, key: str) -> Array:
        """Read a text value of atomistic data, such as `config_type`, for every frame.

        See docs/atoms.md#text.

        Args:
            key: The value's name in the files.

        Returns:
            A NumPy array of str objects, which are empty where a frame has none.

        Raises:
            ValueError: The dataset has no text value of that name.

        Example:
            >>> with open("h.xyz", "w") as file:
            ...     _ = file.write("1\\nconfig_type=gas\\nH 0 0 0\\n")
            >>> ff.open_atoms("h.xyz", cache="parsed").metadata("config_type").tolist()
            ['gas']
        """
        texts = [text for text in self._contents.texts if text.key == key]
        if texts:
            return strings_at(texts, self.source_index(slice(None)))
        keys = self._contents.text_keys
        advice = did_you_mean(key, keys) if keys else "It has no text values at all."
        if key in self._contents.columns:
            advice = "That is a field, which batches hold."
        raise ValueError(f"The dataset has no text value {quoted(key)}. {advice}")

    def sizes(self, indices: Any) -> Ints:
        """Return the size of each of these frames, without reading them.

        A frame's size is its number of atoms; else its length in the first field whose first axis
        varies; else in the first that has an axis; else 1.

        Args:
            indices: One index, a list or array of them, a boolean mask or a slice.

        Returns:
            A NumPy array of integers, or one number for one index.

        Example:
            >>> ff.open_frames(ff.Ragged(np.arange(7), [0, 2, 5, 7])).sizes([0, 1]).tolist()
            [2, 3]
        """
        field = self._contents.sized_field()
        return self._per_frame(indices, partial(self._contents.sizes, field=field))

    def source_index(self, indices: Any) -> Ints:
        """Return the number that each of these frames had before any `subset` or `split`.

        Args:
            indices: One index, a list or array of them, a boolean mask or a slice.

        Returns:
            A NumPy array of integers, or one number for one index.

        Example:
            >>> ff.synthetic(10, {"x": ()}).subset([7, 2, 5]).source_index([0, 2]).tolist()
            [7, 5]
        """
        numbering = self._contents.numbering or Numbering.identity(len(self))
        return self._per_frame(indices, numbering.column.offsets)

    def _per_frame(self, indices: Any, lookup: Callable[[Ints], Ints]) -> Ints:
        """Return what `lookup` gives for a user's indices. An array of them keeps its shape."""
        if not isinstance(indices, slice):
            indices = as_array(indices)
        if isinstance(indices, slice) or indices.dtype == np.bool_:
            return lookup(self._selected_frames(indices))
        found = lookup(frame_numbers(indices.reshape(-1), len(self)))
        result: Ints = found.reshape(indices.shape)[()]  # A lone index gives a number.
        return result

    def _selected_frames(self, indices: Any) -> Ints:
        """Return the frames that indices, a slice or a mask with the scan's axes select."""
        if isinstance(indices, slice):
            return selected_frames(indices, len(self))
        array = as_array(indices)
        frames = selected_frames(array, len(self))
        # Only a mask has got here with several axes.
        self._contents.counting_axes.require_same(
            "The mask", array.shape, self._contents.description
        )
        return frames

    def transform(self, field: str, *ops: Op) -> "Dataset":
        """Return a dataset in which ops change each frame of one field, while it is loaded.

        See docs/ops.md.

        Args:
            field: The field's name.
            *ops: Ops such as `ff.Crop` and `ff.Scale`, which are applied in this order.

        Raises:
            DataError: An op does not fit the frames, as they are at that point; or a `Cast` would
                turn the missing values of an array of integers into 0.

        Example:
            >>> scan = ff.open_frames(np.ones((10, 8, 8), np.uint16))
            >>> scan.transform("frames", ff.Bin(2), ff.Scale(0.25)).fields["frames"]
            Field(dtype=torch.float32, shape=(4, 4))
        """
        column = self._contents.column(field)
        for op in ops:
            if not isinstance(op, Op):
                raise TypeError(
                    f"transform takes ops such as ff.Cast(...) and ff.Pad(...), not {quoted(op)}."
                )
            is_to_integers = isinstance(op, Cast) and dtype_name(op.dtype) in INTEGERS
            if is_to_integers and column.has_missing_integers():
                raise DataError(
                    f"Field {field!r} of {self._contents.description} declares a missing value, "
                    f"which {op} would turn into 0, as if it were a real label or count. Leave the "
                    "Cast out, and choose its number in a batch transform, as in "
                    f"batch[{field!r}].nan_to_num(-1).long()."
                )
            column = replace(column.with_op(op, field), ops=(*column.ops, repr(op)))
        units = dict(self._contents.field_units)
        if any(isinstance(op, Scale) for op in ops):
            units.pop(field, None)
        columns = {**self._contents.columns, field: column}
        return Dataset(replace(self._contents, given_columns=columns, field_units=units))

    def subset(self, indices: Any) -> "Dataset":
        """Return a dataset of these frames, in this order.

        Args:
            indices: Indices, a boolean mask or a slice. A mask is flat, or has the scan's axes. A
                slice takes no memory for each frame.

        Raises:
            DataError: The mask has other axes than the scan, such as the same in another order.
            IndexError: An index is out of range, or the mask is of another size than the dataset.

        Example:
            >>> numbers = ff.open_frames(np.arange(10))
            >>> len(numbers.subset(slice(0, None, 2))), numbers.subset([7, 2])[0]["frames"]
            (5, tensor(7))
        """
        # A range needs no index, if it lies within the dataset and so has nothing to wrap.
        every = range(len(self))
        span = every[indices] if isinstance(indices, slice) else indices
        if isinstance(span, range) and len(span) > 1 and span[0] in every and span[-1] in every:
            return Dataset(self._contents.subset(span))
        return Dataset(self._contents.subset(self._selected_frames(indices)))

    def filter(self, keep: Callable[[dict[str, torch.Tensor]], Any]) -> "Dataset":
        """Return the subset of the frames that pass a test, in their order.

        It reads every frame once, now. See docs/training.md#look-at-the-data-and-filter-it.

        Args:
            keep: A function from a batch to one bool for each of its frames. Batches are on the
                CPU, as `collate="pack"` makes them, and may hold any of the frames.

        Raises:
            TypeError: `keep` returns something other than bools.
            ValueError: It does not return one for each frame.

        Example:
            >>> numbers = ff.open_frames({"n": np.arange(10)})
            >>> numbers.filter(lambda batch: batch["n"] % 4 == 0).read("n")
            tensor([0, 4, 8])
        """
        return Dataset(self._contents.subset(kept_frames(self._contents, keep)))

    def read(self, field: str) -> torch.Tensor:
        """Read one field of every frame, after its ops, into a new tensor on the CPU.

        Frames of one shape are stacked. Those of unequal length are packed, and then
        `read("atom_ptr")` or `read("<field>_ptr")` gives their offsets.

        As in a batch, a label is zero in a frame that lacks it. `read("<field>_mask")`, or DeePMD's
        `read("find_<field>")`, says which frames have it. See
        docs/training.md#look-at-the-data-and-filter-it.

        Args:
            field: The field's name.

        Raises:
            DataError: The frames differ in another axis than the first.
            ValueError: The dataset has no such field.

        Example:
            >>> ragged = ff.open_frames({"x": ff.Ragged(np.arange(5), [0, 2, 5])})
            >>> ragged.read("x").tolist(), ragged.read("x_ptr").tolist()
            ([0, 1, 2, 3, 4], [0, 2, 5])
        """
        if not isinstance(field, str):
            raise TypeError(f"read takes the name of one field, not {quoted(field):.80}.")
        if field not in self._contents.columns and field in self._contents.text_keys:
            raise ValueError(f"{field!r} is text, and no field. Use dataset.metadata({field!r}).")
        return read_field(self._contents, field)

    def split(self, sizes: Sequence[float], *, seed: int = 0, by: Any = None) -> list["Dataset"]:
        """Divide the frames at random into disjoint subsets, which together cover the dataset.

        Each keeps its frames in their stored order, so that `ff.Blocks` still reads neighbours
        together. The choice is the same in every process. See docs/training.md#hold-out-frames.

        Args:
            sizes: Counts that add up to the length, or fractions that add up to 1, which are
                rounded as in torch's `random_split`. With `by` they are approximate.
            seed: Picks the frames.
            by: What keeps frames together: `"part"`, the name of a text value or scalar field, or
                an array with a key for each frame. Except for `"part"`, a key's side depends only
                on the key, the seed and the fractions, so it stays as data is added.

        Returns:
            A list with a dataset for each of `sizes`.

        Raises:
            DataError: Some frames have no key, or there are fewer parts than sides; or patches
                overlap, and `by` is not `"part"`.

        Example:
            >>> dataset = ff.open_frames({"run": np.arange(100) // 10})
            >>> [len(side) for side in dataset.split([0.9, 0.1])]
            [90, 10]
            >>> train, valid = dataset.split([0.7, 0.3], by="run")
            >>> set(train.read("run").tolist()) & set(valid.read("run").tolist())
            set()
        """
        if isinstance(by, str) and by == "part":
            return list(map(Dataset, split_by_part(self._contents, sizes, seed)))
        require_no_overlap(self._contents)
        if by is None:
            sides = split_frames(len(self), sizes, seed)
        else:
            sides = split_by_key(frame_keys(self._contents, by, self.metadata), sizes, seed)
        return [Dataset(self._contents.subset(frames)) for frames in sides]

    def with_fields(
        self, sources: Mapping[str, Any], *, storage_options: Mapping[str, Any] | None = None
    ) -> "Dataset":
        """Return a dataset with more fields, such as labels.

        In a lone array, the leading axes that multiply to the number of frames count them. If
        there are several, they must agree with the scan's. Beside atoms, `forces` and a ragged
        field with a row for each atom are collated as the atoms are. See
        docs/scans.md#add-labels-and-take-a-part.

        Args:
            sources: A dict from each new name to a source, as for `ff.open_frames`, or to a dataset
                of one field.
            storage_options: The settings and keys for sources in a bucket. See
                docs/bucket-access.md#credentials.

        Raises:
            DataError: A source has another number of frames than the dataset, or counts them along
                other axes; or a field such as `forces` lacks a row for each atom.
            ValueError: The dataset has a field of that name already.

        Example:
            >>> scan = ff.open_frames(np.ones((4, 5, 8, 8)), frame_ndim=2)
            >>> scan.with_fields({"position": np.zeros((4, 5, 2))}).fields["position"].shape
            (2,)
        """
        if not isinstance(sources, Mapping):
            raise TypeError(
                f"with_fields takes a dict of field name to source, not {type(sources).__name__}."
            )
        data = self._contents
        orders = [data.file_order]
        for name, source in sources.items():
            if not isinstance(name, str):
                raise TypeError(f"Field names must be strings, not {name!r}.")
            if name in data.columns:
                raise ValueError(f"The dataset already has a field called {name!r}.")
            if isinstance(source, Dataset | Subset):
                given = contents(source)
            else:
                with paths.storage_session(storage_options):
                    given = open_fields({name: source}, frames=len(self))[name]
            if len(given.columns) != 1:
                raise ValueError(f"The dataset given for {name!r} must have exactly one field.")
            ((given_name, column),) = given.columns.items()
            if len(column) != len(self):
                raise DataError(
                    f"Field {name!r} ({given.description}) has {len(column):,} frames, but the "
                    f"dataset has {len(self):,}. To label a subset, attach the field first."
                )
            matches = {**data.matches, name: given.matches.get(given_name, ())}
            require_same_matches(matches)
            axes = common_axes(data, "the dataset", given, name)
            column = attached_column(data, name, column, given.description)
            columns = {**data.columns, name: column}
            data = replace(data, given_columns=columns, counting_axes=axes, matches=matches)
            orders.append(given.file_order)
        return Dataset(replace(data, file_order=FileOrder.side_by_side(orders)))

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        """Read one frame, as a dict of CPU tensors."""
        try:
            index = operator.index(index)
        except TypeError:
            raise TypeError(
                f"A dataset takes one whole number as index, not {quoted(index):.80}. "
                "For several frames use subset, or ff.Feed(dataset).load_batches."
            ) from None
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, torch.Tensor]]:
        """Read several frames at once, each as its own dict. torch's DataLoader calls this."""
        frames = frame_numbers(indices, len(self))
        if not len(frames):
            return []
        if self._reader is None:
            self._reader = FrameReader(self._contents.columns)
        one_each = np.arange(len(frames) + 1)
        try:
            batches = self._reader.load(self._reader.plan(frames, one_each))
        except (IndexError, StopIteration) as error:  # A loop would take these for the end.
            others = " and others" if len(frames) > 1 else ""
            part = self.parts[self._contents.frame_parts.at(frames[0])]
            raise DataError(
                f"Reading frame {frames[0]}{others} from {part.name} raised {error!r}."
            ) from error
        return [{name: tensor.squeeze_(0) for name, tensor in batch.items()} for batch in batches]


def contents(dataset: Dataset | Subset[Any]) -> Contents:
    """Return what a dataset, or torch's `Subset` of one, holds."""
    return as_dataset(dataset)._contents


def as_dataset(dataset: Any) -> Dataset:
    """Return the dataset itself, or one of the frames that torch's `Subset` of a dataset picks."""
    # A subclass with its own `__getitem__` may change the frames, which a subset would not.
    if isinstance(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__:
        inner, indices = as_dataset(dataset.dataset), dataset.indices
        is_span = isinstance(indices, range)
        return inner.subset(indices if is_span else frame_numbers(indices, len(inner)))
    if not isinstance(dataset, Dataset):
        raise TypeError(
            f"Expected a framefeed Dataset, not {type(dataset).__name__}. Open files or arrays "
            "with ff.open_frames, and wrap other readers in ff.from_reader."
        )
    return dataset
