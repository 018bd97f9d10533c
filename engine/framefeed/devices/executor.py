"""What the two executors have in common."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch

from framefeed.base.dtypes import Ints
from framefeed.base.threads import Workers
from framefeed.plan.chunk import Plan

Batch: TypeAlias = dict[str, torch.Tensor]


class Chunk(NamedTuple):
    """Batches whose content is complete."""

    batches: Iterator[Batch]
    """Advance it on the consumer's thread: that is when each batch is handed over."""
    routes: dict[str, int]
    """Bytes read, by route."""


class Executor(Protocol):
    """Runs one spec's plans on one device. Several threads may do so at once."""

    @property
    def gds(self) -> str:
        """How file bytes have reached the device so far."""

    def load(self, plan: Plan, workers: Workers, stream: Any = None) -> Chunk:
        """Make the plan's batches. `stream` is one on which the consumer may use them."""

    def fill(self, plan: Plan, targets: Ints, workers: Workers) -> dict[str, int]:
        """Write each batch of each field to its address in `targets`; return the bytes by route."""

    def reserve(self, nbytes: int) -> tuple[object, int]:
        """Memory on the device: its owner and its address."""

    def free_bytes(self) -> int:
        """How much more `reserve` could give."""

    def close(self) -> None:
        """Release handles. No call may be running."""
