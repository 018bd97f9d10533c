"""`framefeed bench`: the rate of each route on a user's own data."""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from framefeed import DataError, Dataset, Feed, Loader
from framefeed.cli.opening import open_path, packing_all
from framefeed.cli.output import amount, say, say_json, table
from framefeed.loading.internal import choose_device, files_of, installed, progress_bar

_ROUNDS = 3
_WORTH_SETTING = 1.15  # A smaller gain over the defaults is within the noise.
_Rates = tuple[float, float]
"""Frames and stored bytes per second."""


def bench(
    path: str,
    frame_ndim: int | None,
    batch_size: int,
    device: str,
    seconds: float,
    cold: bool,
    as_json: bool,
) -> int:
    dataset = open_path(path, frame_ndim)
    if not len(dataset):
        raise DataError(f"{path} has no frames.")
    if cold and not hasattr(os, "posix_fadvise"):
        raise ValueError("--cold needs posix_fadvise, which this system lacks.")
    files, chosen = files_of(dataset), choose_device(device)
    settings: list[dict[str, str]] = [{}, {"io": "pread"}]
    with suppress(ValueError):  # There are more files than can be mapped.
        Feed(dataset, device="cpu", io="mmap").close()
        settings.append({"io": "mmap"})
    if chosen.type == "cuda":
        settings += [{"io": "direct"}] * installed("kvikio") + [{"backend": "native"}] * installed(
            "nvidia.dali"
        )
    prepare = partial(_evict, files) if cold else None
    common = {"batch_size": batch_size, "device": chosen, "collate": packing_all(dataset)}
    trials: list[Callable[[int], _Rates]] = [
        partial(_stream, dataset, common | setting, seconds / _ROUNDS, prepare)
        for setting in settings
    ]
    trials.append(lambda _: _read_plainly(files, seconds / _ROUNDS, prepare))
    rates: list[list[_Rates]] = [[] for _ in trials]
    with progress_bar("Timing", _ROUNDS * len(trials)) as advance:
        for number, (trial, results) in itertools.product(
            range(_ROUNDS), zip(trials, rates, strict=True)
        ):
            results.append(trial(number))
            advance(1)
    *medians, (_, plain) = [
        tuple(map(statistics.median, zip(*results, strict=True))) for results in rates
    ]
    routes = [
        {"setting": setting, "frames_per_second": frames, "bytes_per_second": nbytes}
        for setting, (frames, nbytes) in zip(settings, medians, strict=True)
    ]
    best = max(range(len(medians)), key=lambda number: medians[number][0])
    use = settings[best] if medians[best][0] > _WORTH_SETTING * medians[0][0] else {}
    report = {"path": path, "device": str(chosen), "batch_size": batch_size, "cold": cold}
    report |= {"routes": routes, "plain_read_bytes_per_second": plain, "use": use}
    if as_json:
        say_json(report)
    else:
        say(*_lines(report))
    return 0


def _evict(files: Sequence[Any]) -> None:
    for file in files:
        with open(file.name, "rb", buffering=0) as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _stream(
    dataset: Dataset, options: dict[str, Any], seconds: float, prepare: Any, seed: int
) -> _Rates:
    """Shuffled batches for some seconds; from a cold start, for at most one epoch."""
    make = partial(Loader, dataset, shuffle=True, rank=0, world_size=1, **options)
    with make(seed=-1) as loader:  # Kernels are compiled or loaded outside the timing.
        for _ in itertools.islice(loader, 32):
            pass
    if prepare:
        prepare()
    with make(seed=seed) as loader:
        frames, began = 0, time.perf_counter()
        for batch in itertools.chain.from_iterable(
            [loader] if prepare else itertools.repeat(loader)
        ):
            frames += len(batch["frame_index"])
            if time.perf_counter() - began > seconds:
                break
        rate, stats = frames / (time.perf_counter() - began), loader.stats
    return rate, rate * sum(stats.bytes_by_route.values()) / stats.frames


def _read_plainly(files: Sequence[Any], seconds: float, prepare: Any) -> _Rates:
    """The files from start to end, on one thread."""
    if prepare:
        prepare()
    buffer, nbytes, began = bytearray(4 << 20), 0, time.perf_counter()
    for file in files if prepare else itertools.cycle(files):
        with open(file.name, "rb", buffering=0) as stream:
            while (count := stream.readinto(buffer)) and time.perf_counter() - began < seconds:
                nbytes += count
        if time.perf_counter() - began >= seconds:
            break
    return 0, nbytes / (time.perf_counter() - began)


def _words(setting: dict[str, str]) -> str:
    return ", ".join(f'{name}="{value}"' for name, value in setting.items()) or "the defaults"


def _lines(report: dict[str, Any]) -> list[str]:
    plain = report["plain_read_bytes_per_second"]
    rows = [("setting", "frames/s", "read", "of a plain read")]
    for route in report["routes"]:
        rate = route["bytes_per_second"]
        share = f"{rate / plain:.0%}" if plain else ""
        rows.append(
            (
                _words(route["setting"]),
                f"{route['frames_per_second']:,.0f}",
                f"{amount(rate)}/s",
                share,
            )
        )
    rows.append(("plain read, in order, one thread", "", f"{amount(plain)}/s", ""))
    cache = (
        "dropped from the page cache before each run"
        if report["cold"]
        else "cached as far as they fit"
    )
    return [
        f"Shuffled batches of {report['batch_size']} to {report['device']}; files {cache}.",
        "",
        *table(rows),
        "",
        f"Use {_words(report['use'])}.",
    ]
