"""DALI pipelines with users' own operators, fed by a Loader."""

import base64
import ctypes
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import IterableDataset

from framefeed.base.dtypes import COMPLEX, UNKNOWN_TO_NUMPY, torch_dtype
from framefeed.base.errors import did_you_mean
from framefeed.base.optional import require
from framefeed.devices.cuda import device as hardware
from framefeed.devices.cuda.slabs import on_host
from framefeed.devices.executor import Batch
from framefeed.devices.transport import external_pipeline, orders_on_streams
from framefeed.jit.records import PACK
from framefeed.loading.engine import Stats
from framefeed.loading.loader import Loader
from framefeed.order.shuffle import key_of
from framefeed.plan.spec import FRAME_INDEX

__all__ = ["Pipeline"]

_Graph = Callable[[dict[str, Any]], Mapping[str, Any]]
_RANDOM_STATE = "dali"
# torch 2.4 cannot describe these to DALI on a GPU, so their bits go in as signed numbers.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Pipeline(IterableDataset[Batch]):
    """Runs `graph` on every batch of `loader`, and is iterated like it.

    `graph` takes a dict of DALI data nodes, one sample for each frame, and returns such a dict.
    Fields that it does not return pass by unchanged. `layouts` gives fields a DALI layout, as in
    `{"frames": "HW"}`.
    """

    def __init__(
        self, loader: Loader, graph: _Graph, *, layouts: Mapping[str, str] | None = None
    ) -> None:
        if not isinstance(loader, Loader):
            raise TypeError(f"A Pipeline takes an ff.Loader, not {type(loader).__name__}.")
        self._dali = require("nvidia.dali")
        self._loader, self._graph, self._layouts = loader, graph, dict(layouts or {})
        spec, settings = loader._engine.spec, loader._engine.settings
        self._dtypes = {name: column.dtype for name, column in spec.columns.items()}
        self._dtypes |= {key: "bool" for key in spec.companions if key.endswith("_mask")}
        self._dtypes[FRAME_INDEX] = "int64"
        self._offsets = {
            name: key
            for key, names in spec.companions.items()
            for name in names
            if spec.modes[name] == PACK
        }
        for name, axes in self._layouts.items():
            if name not in spec.columns:
                raise ValueError(
                    f"layouts names the unknown field {name!r}. {did_you_mean(name, spec.columns)}"
                )
            if len(axes) != len(shape := spec.columns[name].shape):
                raise ValueError(
                    f"The layout {axes!r} does not fit {name!r}, whose frames have shape {shape}."
                )
        self._device = (
            hardware.Device(settings.device.index) if settings.device.type == "cuda" else None
        )
        self._stream = self._device.new_stream() if self._device else None
        self._handle = self._stream.handle if self._stream else None
        self._outputs_on = self._handle if orders_on_streams() else None
        self._threads = settings.threads
        size = loader._ordering.batch_size
        self._room = size if isinstance(size, int) else 1
        self._pipeline: Any = None
        self._build()

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """What is queued inside comes before what the caller queues next. The host never waits."""
        if self._device is None or self._stream is None:
            yield
            return
        try:
            with self._device.using(self._stream):
                yield
        finally:
            # After an error too: DALI may still be reading a batch that is about to be freed.
            self._device.follow(self._stream)

    def _build(self, checkpoint: bytes | None = None) -> None:
        """Make the DALI pipeline. Its random operators are seeded from where the loader is."""
        loader, device_id = self._loader, self._device.index if self._device else None
        place = loader._ordering.seed, loader._shard().rank, loader.epoch, loader._place.position
        seed = int(key_of("dali", *place)[0] >> np.uint64(33))
        pipeline = external_pipeline(
            self._room,
            device_id,
            self._threads,
            seed=seed,
            enable_checkpointing=True,
            checkpoint=checkpoint,
        )
        with pipeline:
            sources = {name: self._source(name, device_id) for name in self._dtypes}
            results = self._graph(dict(sources))
            node_type = self._dali.pipeline.DataNode
            if not isinstance(results, Mapping) or not all(
                isinstance(n, node_type) for n in results.values()
            ):
                raise TypeError(
                    f"graph must return a dict of name to DALI data node, not {results!r:.200}."
                )
            results = {
                name: node for name, node in results.items() if node is not sources.get(name)
            }
            if device_id is not None:
                results = {name: node.gpu() for name, node in results.items()}
            used = _upstream(results.values())
            self._inputs = [name for name, node in sources.items() if id(node.source) in used]
            self._outputs = list(results)
            for name in self._inputs:
                if self._dtypes[name] in (*COMPLEX, *UNKNOWN_TO_NUMPY):
                    raise TypeError(
                        f"Field {name!r} is {self._dtypes[name]}, which DALI would refuse or "
                        "corrupt. Leave it out of the graph, so that it passes by, or Cast it."
                    )
            if results:
                pipeline.set_outputs(*results.values())
        if results:
            with self._on_side_stream():
                pipeline.build()
        self._pipeline = pipeline

    def _source(self, name: str, device_id: int | None) -> Any:
        node = self._dali.fn.external_source(
            name=f"field {name}",
            device="cpu" if device_id is None else "gpu",
            layout=self._layouts.get(name),
            no_copy=False,
        )
        if self._dtypes[name] == "bool":
            # DALI takes a bool array on a GPU for int8, so bools go in as bytes.
            return self._dali.fn.cast(node, dtype=self._dali.types.BOOL)
        if self._device and torch_dtype(dtype := self._dtypes[name]) in _SIGNED:
            return self._dali.fn.reinterpret(node, dtype=getattr(self._dali.types, dtype.upper()))
        return node

    def _feed(
        self, pipeline: Any, name: str, data: torch.Tensor, lengths: list[int] | None
    ) -> None:
        data = data.view(torch.uint8) if data.dtype == torch.bool else data
        if self._device and data.dtype in _SIGNED:
            data = data.view(_SIGNED[data.dtype])
        # DALI asks CUDA for a stream whenever it is given a tensor, even one on the CPU.
        parts = [
            part if part.is_cuda else part.numpy()
            for part in ([data] if lengths is None else torch.split(data, lengths))
        ]
        pipeline.feed_input(
            f"field {name}",
            parts[0] if lengths is None else parts,
            layout=self._layouts.get(name),
            cuda_stream=self._handle,
        )

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._loader:
            yield self._run(batch) if self._outputs else batch

    def _run(self, batch: Batch) -> Batch:
        frames = len(batch[FRAME_INDEX])
        if frames > self._room or self._pipeline is None:
            self._room = max(self._room, 1 << (frames - 1).bit_length())
            self._build()
        # An error inside an operator kills a DALI pipeline, so it is kept only after a success.
        pipeline, self._pipeline = self._pipeline, None
        with self._on_side_stream():
            rows = {
                key: np.diff(on_host(batch[key])).tolist() for key in set(self._offsets.values())
            }
            lengths = {name: rows[key] for name, key in self._offsets.items()}
            for name in self._inputs:
                self._feed(pipeline, name, batch[name], lengths.get(name))
            on = self._outputs_on
            outputs = pipeline.run() if on is None else pipeline.run(on)
            made = {
                name: self._to_torch(name, samples, frames, lengths.get(name))
                for name, samples in zip(self._outputs, outputs, strict=True)
            }
        self._pipeline = pipeline
        if self._device:
            self._device.record_stream(made.values(), self._device.current_stream())
        return batch | made

    def _to_torch(
        self, name: str, samples: Any, frames: int, lengths: list[int] | None
    ) -> torch.Tensor:
        """A copy that torch owns: stacked, or packed again if the field came packed."""
        shapes = [tuple(shape) for shape in samples.shape()[:frames]]
        if lengths is None:
            shape, fits = (len(samples), *shapes[0]), len(set(shapes)) == 1
        else:
            shape = (sum(lengths), *shapes[0][1:])
            fits = shapes == [(length, *shape[1:]) for length in lengths]
        if not fits or len(samples) != frames:
            need = "one shape" if lengths is None else "the lengths that they came with"
            raise ValueError(
                f"The graph gave {name!r} {len(samples)} samples with the shapes "
                f"{sorted(set(shapes))[:8]}, "
                f"but a batch needs {frames} samples of {need}."
            )
        dtype = torch_dtype(np.dtype(self._dali.types.to_numpy_type(samples.dtype)).name)
        if self._device:
            out = self._device.empty(shape, dtype)
            queued = {"cuda_stream": ctypes.c_void_p(self._handle), "non_blocking": True}
        else:
            out, queued = torch.empty(shape, dtype=dtype, device="cpu"), {}
        if out.numel():
            samples.copy_to_external(ctypes.c_void_p(out.data_ptr()), **queued)
        return out

    def __len__(self) -> int:
        return len(self._loader)

    @property
    def epoch(self) -> int:
        return self._loader.epoch

    @property
    def sampler(self) -> Any:
        return self._loader.sampler

    @property
    def batch_sampler(self) -> Any:
        return self._loader.batch_sampler

    @property
    def stats(self) -> Stats:
        return self._loader.stats

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def _circumstances(self) -> list[Any]:
        return [self._dali.__version__, self._loader._shard().rank, self._device is not None]

    def state_dict(self) -> dict[str, Any]:
        """The loader's state, and that of the graph's random operators."""
        state = self._loader.state_dict()
        if self._outputs and self._pipeline is not None:
            saved = base64.b64encode(self._pipeline.checkpoint()).decode()
            state[_RANDOM_STATE] = {
                "on": self._circumstances(),
                "samples": self._room,
                "checkpoint": saved,
            }
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the next batch. On the same rank and DALI version, random operators go on
        too."""
        self._loader.load_state_dict(state)
        saved = state.get(_RANDOM_STATE)
        if saved and saved["on"] == self._circumstances():
            self._room = saved["samples"]
            self._build(base64.b64decode(saved["checkpoint"]))
        else:
            self._build()

    def close(self) -> None:
        """Close the loader too."""
        self._pipeline = None
        self._loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _upstream(nodes: Any) -> set[int]:
    """The ids of the operators that these data nodes depend on."""
    seen: set[int] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif id(node.source) not in seen:
            seen.add(id(node.source))
            pending += node.source.inputs
    return seen
