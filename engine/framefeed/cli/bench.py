"""`framefeed bench`: the rate of each route on a user's own data."""

import itertools
import os
import resource
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, NamedTuple

import typer

from framefeed import DataError, Dataset, Feed, Loader
from framefeed.cli.arguments import Data, Device, FrameNdim, Json, open_path, packing_all
from framefeed.cli.output import amount, show, table
from framefeed.loading.internal import (
    choose_device,
    engine_of,
    files_of,
    installed,
    paths,
    progress_bar,
)

_ROUNDS = 3
_WORTH_SETTING = 1.15  # A smaller gain over the defaults is within the noise.
_BUSY = 0.7  # Of the cores.


class _Rates(NamedTuple):
    frames: float
    """Per second."""
    nbytes: float
    """Stored bytes per second."""
    decoded: float = 0
    """Decoded bytes per second."""
    waits: float = 0
    """1 if the storage was read while cores were idle."""


def bench(
    path: Data,
    frame_ndim: FrameNdim = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Frames in a batch.")] = 32,
    device: Device = "auto",
    seconds: Annotated[float, typer.Option(min=0.01, help="How long to time each route.")] = 3.0,
    cold: Annotated[
        bool, typer.Option("--cold", help="Drop the files from the page cache before each run.")
    ] = False,
    as_json: Json = False,
) -> int:
    """Time each read route on your data, and say which to use."""
    dataset = open_path(path, frame_ndim)
    if not len(dataset):
        raise DataError(f"{path} has no frames.")
    if cold and not hasattr(os, "posix_fadvise"):
        raise ValueError("--cold needs posix_fadvise, which this system lacks.")
    files, chosen = files_of(dataset), choose_device(device)
    is_remote = bool(files) and not any(paths.is_local(file.name) for file in files)
    settings = [{}] if is_remote else _local_routes(dataset, chosen.type == "cuda")
    if chosen.type == "cuda" and installed("nvidia.dali"):
        settings.append({"backend": "native"})
    prepare = partial(_evict, files) if cold else None
    common = {"batch_size": batch_size, "device": chosen, "collate": packing_all(dataset)}
    trials = [
        partial(_stream, dataset, common | own, seconds / _ROUNDS, prepare) for own in settings
    ]
    rates = _in_turns([*trials, lambda _: _read_plainly(files, seconds / _ROUNDS, prepare)])
    *medians, plain = [_Rates(*map(statistics.median, zip(*own, strict=True))) for own in rates]
    routes = [
        {"setting": setting, "frames_per_second": rate.frames, "bytes_per_second": rate.nbytes}
        for setting, rate in zip(settings, medians, strict=True)
    ]
    usual = medians[0]
    decoding = usual.decoded > 0 and not usual.waits and usual.nbytes < plain.nbytes / 2
    use = {} if decoding else settings[advised([[r.frames for r in own] for own in rates[:-1]])]
    report = {"path": path, "device": str(chosen), "batch_size": batch_size, "cold": cold}
    report |= {"routes": routes, "plain_read_bytes_per_second": plain.nbytes, "use": use}
    report |= {"decoded_bytes_per_second": usual.decoded, "decoding_is_the_limit": decoding}
    show(report, _lines(report), as_json)
    return 0


def _in_turns(trials: Sequence[Callable[[int], _Rates]]) -> list[list[_Rates]]:
    """The rates of each trial in every round. A trial is given the round's number."""
    rates: list[list[_Rates]] = [[] for _ in trials]
    with progress_bar("Timing", _ROUNDS * len(trials)) as advance:
        for number in range(_ROUNDS):
            for trial, results in zip(trials, rates, strict=True):
                results.append(trial(number))
                advance(1)
    return rates


def _local_routes(dataset: Dataset, on_gpu: bool) -> list[dict[str, str]]:
    settings: list[dict[str, str]] = [{}, {"io": "pread"}]
    with suppress(ValueError):  # There are more files than can be mapped.
        Feed(dataset, device="cpu", io="mmap").close()
        settings.append({"io": "mmap"})
    return settings + [{"io": "direct"}] * (on_gpu and installed("kvikio"))


def advised(rates: Sequence[Sequence[float]]) -> int:
    """Which setting to advise, given the rates of each in every round. The first is the default.

    So that a second run agrees, a setting has to win in its worst round against the best round of
    the one that it replaces.
    """
    best = 0
    for number, own in enumerate(rates):
        if min(own) > _WORTH_SETTING * max(rates[best]):
            best = number
    return best


def _evict(files: Sequence[Any]) -> None:
    for file in (file for file in files if paths.is_local(file.name)):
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
        frames, began, before = 0, time.perf_counter(), _usage()
        for batch in itertools.chain.from_iterable(
            [loader] if prepare else itertools.repeat(loader)
        ):
            frames += len(batch["frame_index"])
            if time.perf_counter() - began > seconds:
                break
        took, stats = time.perf_counter() - began, loader.stats
        busy, fetched = (now - then for now, then in zip(_usage(), before, strict=True))
        waits = fetched > 0 and busy < _BUSY * took * engine_of(loader).settings.threads
    routes = {route: n * frames / stats.frames / took for route, n in stats.bytes_by_route.items()}
    decoded = routes.pop("decoded", 0)
    return _Rates(frames / took, sum(routes.values()), decoded, waits)


def _usage() -> tuple[float, float]:
    """The seconds of work that this process has done, and a count of its reads from storage."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime + usage.ru_stime, usage.ru_inblock


def _read_plainly(files: Sequence[Any], seconds: float, prepare: Any) -> _Rates:
    """The files from start to end, on one thread."""
    if prepare:
        prepare()
    buffer, nbytes, began = bytearray(4 << 20), 0, time.perf_counter()
    for file in files if prepare else itertools.cycle(files):
        with file.open() as stream:
            while (count := stream.readinto(buffer)) and time.perf_counter() - began < seconds:
                nbytes += count
        if time.perf_counter() - began >= seconds:
            break
    return _Rates(0, nbytes / (time.perf_counter() - began))


def _words(setting: dict[str, str]) -> str:
    return ", ".join(f'{name}="{value}"' for name, value in setting.items()) or "the defaults"


def _lines(report: dict[str, Any]) -> list[str]:
    plain = report["plain_read_bytes_per_second"]
    rows = [("setting", "frames/s", "read", "of a plain read")]
    for route in report["routes"]:
        rate = route["bytes_per_second"]
        share = f"{rate / plain:.0%}" if plain else ""
        frames = f"{route['frames_per_second']:,.0f}"
        rows.append((_words(route["setting"]), frames, f"{amount(rate)}/s", share))
    rows.append(("plain read, in order, one thread", "", f"{amount(plain)}/s", ""))
    cache = (
        "dropped from the page cache before each run"
        if report["cold"]
        else "cached as far as they fit"
    )
    limit = (
        f"Decoding is the limit, at {amount(report['decoded_bytes_per_second'])}/s of frames, so "
        "the route matters little. More cores help, and so does resident=True if the frames fit."
    )
    return [
        f"Shuffled batches of {report['batch_size']} to {report['device']}; files {cache}.",
        "",
        *table(rows),
        "",
        *[limit] * report["decoding_is_the_limit"],
        f"Use {_words(report['use'])}.",
    ]
