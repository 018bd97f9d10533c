"""The picture that `framefeed inspect --plot` draws.

The panels for images are in `plot_images`, and those for channels and volumes in `plot_volumes`.
Those for other data, which are histograms, are here.
"""

import math
import os
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from framefeed import DataError, Dataset
from framefeed.analysis.atom_summary import element_symbol
from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import printable
from framefeed.cli.plot_images import Panel, as_real, image_panels, plane_shape, spread_frames
from framefeed.cli.plot_volumes import choose_cuts, volume_panels
from framefeed.datasets.atoms.schema import AtomSchema, find_flag
from framefeed.datasets.columns import dataset_columns, from_columns
from framefeed.datasets.dataset import contents

_MOST_FRAMES = 2000
_MOST_VALUES = 20_000_000
_MOST_PANELS = 12
_COLUMNS = 3
# Matplotlib also writes .tif and .raw, but such a file may be someone's data.
_PICTURES = {".avif", ".eps", ".gif", ".jpeg", ".jpg", ".pdf", ".pgf", ".png",
             ".ps", ".svg", ".svgz", ".webp"}  # fmt: skip


def picture_path(path: Path, inputs: Iterable[str]) -> Path:
    """Return the file to draw to. Raise a ValueError if that could overwrite data."""
    if not os.path.splitext(path)[1][1:]:
        path = Path(f"{str(path).rstrip('.')}.png")
    if not path.exists():
        return path
    if any(os.path.exists(name) and path.samefile(name) for name in inputs):
        raise ValueError(f"--plot would overwrite {path}, which it draws. Name another file.")
    if path.resolve().suffix.lower() not in _PICTURES or path.stat().st_nlink > 1:
        raise ValueError(
            f"--plot would overwrite {path}, which may be data or a link to it. Name a new file, "
            "or delete that one."
        )
    return path


def draw(dataset: Dataset, path: Path) -> None:
    """Draw sample images, channels or slices of volumes; or else elements and histograms."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("--plot needs Matplotlib: pip install matplotlib") from None
    if not len(dataset):
        raise DataError(f"{dataset.parts[0].name} has no frames to draw.")
    panels, title, columns = _choose_panels(dataset)
    columns = min(len(panels), columns)
    rows = math.ceil(len(panels) / columns)
    # Without this, a name with two dollar signs would be read as a formula.
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure((4.2 * max(columns, 1.5), 3.4 * rows + 0.4), layout="constrained")
        figure.suptitle(title)
        for number, panel in enumerate(panels, 1):
            panel(figure.add_subplot(rows, columns, number))
        figure.savefig(path, dpi=110)


def _choose_panels(dataset: Dataset) -> tuple[list[Panel], str, int]:
    """Return the panels that suit the frames' shape, a title for all, and the panels in a row."""
    if list(dataset.fields) == ["frames"]:
        shape = tuple(side or 0 for side in dataset.fields["frames"].shape)
        if plane := plane_shape(shape):
            return *image_panels(dataset, plane), _COLUMNS
        if 0 not in shape and (cuts := choose_cuts(shape)):
            return volume_panels(dataset, cuts)
    return *_histogram_panels(dataset), _COLUMNS


def _histogram_panels(dataset: Dataset) -> tuple[list[Panel], str]:
    """Return panels for the elements, the frames' lengths and each label, and a title for all."""
    columns, schema = dataset_columns(dataset), contents(dataset).schema
    frame_values = sum(max(math.prod(shape or ()) for shape in c.shapes) for c in columns.values())
    most_frames = min(_MOST_FRAMES, _MOST_VALUES // max(frame_values, 1))
    frames = np.array(spread_frames(len(dataset), most_frames), np.int64)
    panels: list[Panel] = []
    flags: dict[str, str | None] = {}
    not_drawn: set[str | None] = set()
    if schema is not None:
        panels.append(partial(_draw_elements, _count_elements(dataset, schema, frames)))
        flags = {name: find_flag(name, columns) for name in columns}
        not_drawn = {*schema.structure, *flags.values()}
    varying = [name for name, column in columns.items() if column.shape[:1] == (None,)]
    if varying:
        title = f"Length of {varying[0]}" if schema is None else "Atoms in a frame"
        panels.append(partial(_draw_histogram, dataset.sizes(frames), title))
    for name in columns:
        if name not in not_drawn and len(panels) < _MOST_PANELS:
            flag = flags.get(name)
            labelled = frames[_read_values(dataset, flag, frames) > 0] if flag else frames
            panels.append(partial(_draw_histogram, _read_values(dataset, name, labelled), name))
    sampled = f", of which {len(frames):,} are drawn" if len(frames) < len(dataset) else ""
    return panels, f"{len(dataset):,} frames{sampled}"


def _count_elements(dataset: Dataset, schema: AtomSchema, frames: Ints) -> dict[str, int]:
    """Return the atoms of each element or type in these frames, without virtual ones."""
    species = _read_values(dataset, schema.species, frames).astype(np.int64)
    numbers, counts = np.unique(species[species >= 0], return_counts=True)
    counts_by_name = Counter[str]()
    for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
        if schema.species_are_atomic_numbers:
            name = element_symbol(number)
        elif dataset.type_map:
            name = dataset.type_map[number]
        else:
            name = f"type {number}"
        counts_by_name[printable(name)] += count
    return counts_by_name


def _read_values(dataset: Dataset, field: str, frames: Ints) -> Array:
    """Return every value of one field in these frames, flat, leaving out frames that lack it."""
    column = dataset_columns(dataset)[field]
    only_field = from_columns({field: column}, field)
    items = only_field.__getitems__(frames[column.rows(frames) > 0].tolist())
    return np.concatenate([np.empty(0), *(as_real(item[field]).reshape(-1) for item in items)])


def _draw_elements(counts: dict[str, int], axes: Any) -> None:
    """Draw a bar for each element."""
    names = list(counts)
    axes.bar(range(len(names)), list(counts.values()), tick_label=names)
    axes.tick_params(
        axis="x", labelsize=10 if len(names) < 15 else 5, rotation=90 if len(names) > 25 else 0
    )
    axes.set(title="Elements", ylabel="atoms")


def _draw_histogram(values: Array, title: str, axes: Any) -> None:
    """Draw a histogram of the finite values. A few whole numbers get a bar each."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
    if high - low <= 50 and (finite == finite.round()).all() and abs(high) < 2**40:
        axes.hist(finite, np.arange(low - 0.5, high + 1), rwidth=0.9)
    else:
        margin = max(abs(low), abs(high)) * 1e-9  # So that bins have a width if all values agree.
        axes.hist(finite, 50, range=(low - margin, high + margin))
    bad = f" ({len(values) - len(finite):,} not finite)" if len(finite) < len(values) else ""
    axes.set(title=printable(title) + bad, ylabel="count")
    axes.locator_params(axis="x", nbins=5)
