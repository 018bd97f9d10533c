"""The engine of a Feed or Loader, which follows the program to its GPU where none was named.

A trainer often picks its GPU only after the loader is made. So with several GPUs and none named,
the engine may start late, and may be replaced by one on another GPU.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from framefeed.loading.engine import Engine
from framefeed.loading.footprint import Footprint, require_countable
from framefeed.loading.gpu_choice import (
    chosen_gpu,
    gpu_set_on_thread,
    in_process_group,
    may_be_rank,
    visible_gpu_count,
)
from framefeed.loading.options import Options, choose_device, leaves_gpu_open, validate_options
from framefeed.loading.stats import Stats, WaitTimer
from framefeed.plan.column import Column
from framefeed.plan.spec import BatchSpec
from framefeed.routes.gds import POSIX


class Placement:
    """Holds an engine, and replaces it by one on another GPU until the choice is settled.

    The choice is settled by a current device other than GPU 0, or by `settle`. Starting
    torch.distributed opens it again. Thread-safe.

    Args:
        columns: The dataset's fields.
        options: As the user gave them.
        unpickled: Whether the owner was unpickled, which comes before a spawned rank's own code.

    Attributes:
        spec, footprint: As an engine has them. They are known before one has started.
        waits: The consumer's time, whichever engine it was spent on.
    """

    def __init__(self, columns: Mapping[str, Column], options: Options, *, unpickled: bool) -> None:
        self.waits = WaitTimer()
        self._columns = columns
        self._options = options
        self._may_move = leaves_gpu_open(options)
        self._is_settled = False
        self._settled_in_group = False
        """Whether torch.distributed had been started when the choice was settled, for good."""
        self._is_closed = False
        self._lock = threading.RLock()
        self._engine: Engine | None = None
        self._retired: weakref.WeakSet[Engine] = weakref.WeakSet()
        """Engines that were replaced while they were in use, which `close` must still reach."""
        self._earlier_stats = Stats(frames=0, bytes_by_route={}, gds=POSIX, wait_seconds=0.0)
        if self._may_move and _choice_is_to_come(unpickled):
            validate_options(options)
            require_countable(columns)
            self.spec = BatchSpec(columns, options.collate)
            self.footprint = Footprint(self.spec)
        else:
            engine = self._start()
            self.spec, self.footprint = engine.spec, engine.footprint

    @property
    def has_started(self) -> bool:
        """Whether there is an engine yet."""
        return self._engine is not None

    @property
    def engine(self) -> Engine:
        """The present engine, which is started if there is none yet."""
        return self._engine or self.follow_program(in_use=False)

    @property
    def device(self) -> torch.device:
        """The device that `follow_program` would give now."""
        if self._engine is None or self._choice_is_open():
            return choose_device(self._options.device)
        return self._engine.settings.device

    def describe(self) -> str:
        """Return the device, backend and route for a `repr`, without starting an engine."""
        shown = self._engine.settings if self._engine else self._options._replace(device="cuda")
        return f"device={shown.device}, backend={shown.backend}, io={shown.io}"

    def follow_program(self, *, in_use: bool) -> Engine:
        """Return the engine to go on with, which is a new one if the program's GPU has changed.

        An old engine that is `in_use` finishes its work, and lasts until its last user drops it.
        """
        if self._engine is not None:
            self._engine.require_open()
            if not self._choice_is_open():
                return self._engine
        with self._lock:
            if self._is_closed:
                raise RuntimeError("This object has been closed.")
            old = self._engine
            if old is None:
                return self._start()
            if self.device == old.settings.device:
                self._settle_if_set()
                return old
            engine = self._start()
            self._retire(old, in_use)
            return engine

    def follow_and_settle(self) -> Engine:
        """Return the engine for a Feed's request. The first request settles the choice of GPU."""
        if self._choice_is_open():
            with self._lock:  # Or one thread could close the engine that another has just got.
                self.follow_program(in_use=self._is_settled)
                self.settle()
        return self.engine

    def settle(self) -> None:
        """Stay on the present GPU, unless torch.distributed is started later."""
        if self._choice_is_open():
            self._settled_in_group = in_process_group()
            self._is_settled = True

    def _choice_is_open(self) -> bool:
        """Return whether the choice of GPU may still change."""
        if not self._may_move or self._settled_in_group:
            return False
        return not self._is_settled or in_process_group()

    def _settle_if_set(self) -> None:
        """Settle if the program has set a device, which another thread would not see."""
        if self._may_move and gpu_set_on_thread() is not None:
            self.settle()

    def _start(self) -> Engine:
        """Make an engine on the device that the options mean now."""
        self._engine = engine = Engine(self._columns, self._options, self.waits)
        self._may_move = self._may_move and engine.settings.device.type == "cuda"
        self._settle_if_set()
        return engine

    def _retire(self, engine: Engine, in_use: bool) -> None:
        """Let go of an engine, and keep its statistics."""
        if in_use:
            self._retired.add(engine)
        else:
            from framefeed.devices.cuda.device import release_cached_memory

            engine.close()
            release_cached_memory()  # Another rank may train on that GPU.
        self._earlier_stats = _add_stats(self._earlier_stats, engine.stats)

    @property
    def stats(self) -> Stats:
        """What has been loaded so far, on every GPU."""
        if self._engine is None:
            return self._earlier_stats
        return _add_stats(self._earlier_stats, self._engine.stats)

    def close(self) -> None:
        """Close every engine, and start no other."""
        self._is_closed = True
        for engine in filter(None, [*self._retired, self._engine]):
            engine.close()


def _choice_is_to_come(unpickled: bool) -> bool:
    """Return whether this may be a rank that has not chosen its GPU yet.

    Taking one now would leave a context, and any resident data, on the GPU of another rank.
    """
    if not (unpickled or may_be_rank()):
        return False
    return chosen_gpu(visible_gpu_count()) is None


def _add_stats(earlier: Stats, latest: Stats) -> Stats:
    """Return the latest statistics, with the earlier counts added. The waits are in both."""
    return replace(
        latest,
        frames=earlier.frames + latest.frames,
        bytes_by_route=dict(Counter(earlier.bytes_by_route) + Counter(latest.bytes_by_route)),
        bytes_by_decoder=dict(Counter(earlier.bytes_by_decoder) + Counter(latest.bytes_by_decoder)),
        transform_seconds=earlier.transform_seconds + latest.transform_seconds,
    )


def get_placement(owner: Any) -> Placement:
    """Return the placement of a Feed or a Loader, which is no part of their public interface."""
    placement: Placement = owner._placement
    return placement
