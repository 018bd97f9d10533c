"""The picture that `framefeed inspect --plot` draws."""

import math
from collections import Counter
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from framefeed import DataError, Dataset
from framefeed.cli.output import printable
from framefeed.cli.plot_images import Panel, image_panels, real, spread
from framefeed.loading.internal import Array, columns_of, from_columns, inspection, is_atomistic

_MOST_FRAMES = 2000
_MOST_VALUES = 20_000_000
_MOST_PANELS = 12
_STRUCTURE = (
    "coord",
    "box",
    "atype",
    "real_natoms_vec",
    "positions",
    "atomic_numbers",
    "cell",
    "pbc",
)


def draw(dataset: Dataset, path: Path) -> None:
    """Sample frames, their mean and a scan's image; or element counts and histograms."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("--plot needs Matplotlib: pip install matplotlib") from None
    if not len(dataset):
        raise DataError(f"{dataset.parts[0].name} has no frames to draw.")
    shape = dataset.fields["frames"].shape if list(dataset.fields) == ["frames"] else ()
    is_image = len(shape) >= 2 and all(side and side > 3 for side in shape[-2:]) and all(shape)
    panels, title = image_panels(dataset) if is_image else _distributions(dataset)
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    # Without this, a name with two dollar signs would be read as a formula.
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure((4.2 * max(columns, 1.5), 3.4 * rows + 0.4), layout="constrained")
        figure.suptitle(title)
        for number, panel in enumerate(panels, 1):
            panel(figure.add_subplot(rows, columns, number))
        figure.savefig(path, dpi=110)


def _distributions(dataset: Dataset) -> tuple[list[Panel], str]:
    columns = columns_of(dataset)
    largest = sum(max(math.prod(shape or ()) for shape in c.shapes) for c in columns.values())
    picks = spread(len(dataset), min(_MOST_FRAMES, _MOST_VALUES // max(largest, 1)))
    atomistic = is_atomistic(columns)
    flags = {name: _flag_of(name, columns) for name in columns} if atomistic else {}
    hidden = {*_STRUCTURE, *flags.values()} if atomistic else set()
    panels: list[Panel] = []
    if atomistic:
        panels.append(partial(_elements, _element_counts(dataset, picks)))
    if varying := [name for name, column in columns.items() if column.shape[:1] == (None,)]:
        label = "Atoms in a frame" if atomistic else f"Length of {varying[0]}"
        panels.append(partial(_histogram, dataset.sizes(picks), label))
    for name in columns:
        if name not in hidden and len(panels) < _MOST_PANELS:
            flag = flags.get(name)
            having = np.array(picks)[_values(dataset, flag, picks) > 0] if flag else picks
            panels.append(partial(_histogram, _values(dataset, name, having), name))
    sampled = f", of which {len(picks):,} are drawn" if len(picks) < len(dataset) else ""
    return panels, f"{len(dataset):,} frames{sampled}"


def _flag_of(label: str, fields: Collection[str]) -> str | None:
    """The field that says which frames have a label."""
    return next((flag for flag in (f"find_{label}", f"{label}_mask") if flag in fields), None)


def _element_counts(dataset: Dataset, picks: Any) -> dict[str, int]:
    is_deepmd, names = "atomic_numbers" not in dataset.fields, dataset.type_map
    types = _values(dataset, "atype" if is_deepmd else "atomic_numbers", picks).astype(np.int64)
    name = (names.__getitem__ if names else "type {}".format) if is_deepmd else inspection.symbol_of
    counts = Counter[str]()
    for kind, count in zip(*np.unique(types[types >= 0], return_counts=True), strict=True):
        counts[printable(name(int(kind)))] += int(count)
    return counts


def _values(dataset: Dataset, field: str, picks: Any) -> Array:
    """Every value of one field in these frames, leaving out the frames that lack it."""
    column, picks = columns_of(dataset)[field], np.asarray(picks, np.int64)
    alone = from_columns({field: column}, field)
    frames = alone.__getitems__(picks[column.rows(picks) > 0].tolist())
    return np.concatenate([np.empty(0), *(real(frame[field]).reshape(-1) for frame in frames)])


def _elements(counts: dict[str, int], axes: Any) -> None:
    labels = list(counts)
    axes.bar(range(len(labels)), list(counts.values()), tick_label=labels)
    axes.tick_params(
        axis="x", labelsize=10 if len(labels) < 15 else 5, rotation=90 * (len(labels) > 25)
    )
    axes.set(title="Elements", ylabel="atoms")


def _histogram(values: Array, title: str, axes: Any) -> None:
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
    if high - low <= 50 and (finite == finite.round()).all() and abs(high) < 2**40:
        axes.hist(finite, np.arange(low - 0.5, high + 1), rwidth=0.9)
    else:
        margin = max(abs(low), abs(high)) * 1e-9
        axes.hist(finite, 50, range=(low - margin, high + margin))
    bad = f" ({len(values) - len(finite):,} not finite)" if len(finite) < len(values) else ""
    axes.set(title=printable(title) + bad, ylabel="count")
    axes.locator_params(axis="x", nbins=5)
