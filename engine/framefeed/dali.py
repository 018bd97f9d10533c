"""`Pipeline`: a Loader whose batches pass through a DALI graph of the user's own operators.

Each batch is fed to `external_source` operators, DALI runs once, and its outputs are copied into
tensors that torch owns. This has no tie to `backend="dali"`, which only uploads stored bytes.
"""

import base64
import ctypes
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch.utils.data import IterableDataset

from framefeed.base.dtypes import COMPLEX, UNKNOWN_TO_NUMPY, Array, torch_dtype
from framefeed.base.errors import did_you_mean
from framefeed.base.optional import require
from framefeed.devices.executor import Batch
from framefeed.devices.transport import external_pipeline
from framefeed.jit.records import PACK
from framefeed.loading.internals import LoaderInternals
from framefeed.loading.loader import Loader
from framefeed.loading.options import Settings
from framefeed.loading.stats import Stats
from framefeed.order.shuffle import rng_key
from framefeed.plan.spec import FRAME_INDEX

if TYPE_CHECKING:
    from framefeed.devices.cuda.device import Device, SharedStream

__all__ = ["Pipeline"]

_Graph = Callable[[dict[str, Any]], Mapping[str, Any]]
_STATE_KEY = "dali"  # Under which a saved state holds that of the random operators.


class Pipeline(IterableDataset[Batch]):
    """Run your own DALI operators on every batch of a loader.

    Use it as you would the loader: it gives torch batches, and has the same members. The loader
    reads ahead in the background, but the graph runs when a batch is asked for. It needs NVIDIA
    DALI, but no GPU. See docs/dali.md.

    Args:
        loader: The `ff.Loader` that feeds it.
        graph: A function that takes a dict of DALI data nodes, and returns such a dict. It gets a
            node for each field, each padding mask and `frame_index`, with a sample for each frame.
            A returned key replaces that field or adds one, and other fields pass by unchanged. The
            function may be called more than once.
        layouts: Names for the axes of a frame, by field, as in `{"frames": "HW"}`. Some operators
            need them.

    Raises:
        TypeError: The graph uses a complex, `bfloat16` or `float8` field.

    Example:
        >>> from nvidia.dali import fn
        >>> from framefeed.dali import Pipeline
        >>> def graph(nodes):
        ...     return {"x": fn.transpose(nodes["x"], perm=[1, 0])}
        >>> loader = ff.Loader(ff.synthetic(10, {"x": (2, 3)}), batch_size=4, device="cpu")
        >>> pipeline = Pipeline(loader, graph)
        >>> pipeline.set_epoch(1)
        >>> next(iter(pipeline))["x"].shape
        torch.Size([4, 3, 2])
        >>> pipeline.load_state_dict(pipeline.state_dict())
        >>> [len(batch["x"]) for batch in pipeline]
        [4, 2]
        >>> pipeline.close()
    """

    def __init__(
        self, loader: Loader, graph: _Graph, *, layouts: Mapping[str, str] | None = None
    ) -> None:
        if not isinstance(loader, Loader):
            raise TypeError(f"A Pipeline takes an ff.Loader, not {type(loader).__name__}.")
        self._dali = require("nvidia.dali")
        self._loader = loader
        self._internals = LoaderInternals(loader)
        self._graph = graph
        self._layouts = dict(layouts or {})
        spec = self._internals.spec
        self._dtypes = {name: column.dtype for name, column in spec.columns.items()}
        """The type of each key of a batch that the graph gets a node for."""
        self._dtypes |= {key: "bool" for key in spec.companions if key.endswith("_mask")}
        self._dtypes[FRAME_INDEX] = "int64"
        self._offset_keys = {
            name: key
            for key, names in spec.companions.items()
            for name in names
            if spec.modes[name] == PACK
        }
        """For each packed field, the key of its offsets in a batch."""
        for name, axes in self._layouts.items():
            if name not in spec.columns:
                raise ValueError(
                    f"layouts names the unknown field {name!r}. {did_you_mean(name, spec.columns)}"
                )
            shape = spec.columns[name].shape
            if len(axes) != len(shape):
                raise ValueError(
                    f"The layout {axes!r} does not fit {name!r}, whose frames have shape {shape}."
                )
        batch_size = self._internals.batch_size
        self._most_samples = batch_size if isinstance(batch_size, int) else 1
        """The batch size that DALI is built for. A larger batch has it built again."""
        self._pipeline: Any = None
        """DALI's. It is None until it is built, and after an error in an operator."""
        self._input_names: list[str] = []
        self._output_names: list[str] = []
        self._gpu: Device | None = None
        self._stream: SharedStream | None = None
        self._built_for: tuple[torch.device, int] | None = None
        """The loader's device and rank when the pipeline was built."""
        if (settings := self._internals.settings) is not None:
            self._follow_loader(settings)

    def _follow_loader(self, settings: Settings) -> None:
        """Build the pipeline, unless it is built for the loader's present device and rank."""
        device, rank = settings.device, self._internals.rank
        if self._built_for == (device, rank):
            return
        # Random operators go on where they were, unless their seed was another rank's.
        same_rank = self._built_for is not None and self._built_for[1] == rank
        checkpoint = self._checkpoint() if same_rank else None
        if device.type == "cuda":  # A loader may move between GPUs, but never to the CPU.
            from framefeed.devices.cuda.device import Device

            self._gpu = Device(device.index)
            self._stream = self._gpu.new_stream()
        self._threads = settings.threads
        self._build(checkpoint)
        self._built_for = device, rank

    def _checkpoint(self) -> bytes | None:
        """Return the state of the graph's random operators, if DALI is running a graph."""
        if self._pipeline is None or not self._output_names:
            return None
        return bytes(self._pipeline.checkpoint())

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """Queue the block's GPU work on our own stream, before what the caller queues next.

        The caller's stream waits for ours. The host never does.
        """
        if self._gpu is None or self._stream is None:
            yield
            return
        try:
            with self._gpu.using(self._stream):
                yield
        finally:
            # After an error too: DALI may still be reading a batch that is about to be freed.
            self._gpu.make_current_wait(self._stream)

    def _build(self, checkpoint: bytes | None = None) -> None:
        """Make the DALI pipeline.

        Its random operators go on from `checkpoint`, or else are seeded from where the loader is.
        """
        internals = self._internals
        key = rng_key("dali", internals.seed, internals.rank, self.epoch, internals.position)
        pipeline = external_pipeline(
            batch_size=self._most_samples,
            device_id=self._gpu.index if self._gpu else None,
            threads=self._threads,
            seed=int(key[0] >> np.uint64(33)),  # 31 bits, so that it is never negative.
            enable_checkpointing=True,
            checkpoint=checkpoint,
        )
        with pipeline:
            inputs = {name: self._input_node(name) for name in self._dtypes}
            outputs = self._call_graph(inputs)
            self._input_names = _used_inputs(inputs, outputs.values())
            self._output_names = list(outputs)
            for name in self._input_names:
                if self._dtypes[name] in (*COMPLEX, *UNKNOWN_TO_NUMPY):
                    raise TypeError(
                        f"Field {name!r} is {self._dtypes[name]}, which DALI would refuse or "
                        "corrupt. Leave it out of the graph, so that it passes by, or Cast it."
                    )
            if outputs:
                pipeline.set_outputs(*outputs.values())
        if outputs:
            with self._on_side_stream():
                pipeline.build()
        self._pipeline = pipeline

    def _input_node(self, name: str) -> Any:
        """Return the data node through which one key of each batch enters the graph."""
        node = self._dali.fn.external_source(
            name=f"field {name}",
            device="gpu" if self._gpu else "cpu",
            layout=self._layouts.get(name),
            no_copy=False,
        )
        if self._dtypes[name] == "bool":
            # DALI takes a bool array on a GPU for int8, so bools go in as bytes.
            return self._dali.fn.cast(node, dtype=self._dali.types.BOOL)
        return node

    def _call_graph(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Call the user's function, and return the nodes that it changes or adds, on our device."""
        results = self._graph(dict(inputs))
        node_type = self._dali.pipeline.DataNode
        if not isinstance(results, Mapping) or not all(
            isinstance(node, node_type) for node in results.values()
        ):
            raise TypeError(
                f"graph must return a dict of name to DALI data node, not {results!r:.200}."
            )
        return {
            name: node.gpu() if self._gpu else node
            for name, node in results.items()
            if node is not inputs.get(name)
        }

    def __iter__(self) -> Iterator[Batch]:
        self._follow_loader(self._internals.follow_program())
        for batch in self._loader:
            yield self._run(batch) if self._output_names else batch

    def _run(self, batch: Batch) -> Batch:
        """Run the graph on one batch, and return the batch with the graph's outputs."""
        frames = len(batch[FRAME_INDEX])
        throttle = self._internals.throttle
        if throttle is not None:
            # The outputs are allocated on this thread, and may be far larger than the batch.
            throttle.wait()
        if frames > self._most_samples or self._pipeline is None:
            power_of_two = 1 << (frames - 1).bit_length()  # So that it is seldom built again.
            self._most_samples = max(self._most_samples, power_of_two)
            self._build()
        # An error inside an operator kills a DALI pipeline, so it is kept only after a success.
        pipeline, self._pipeline = self._pipeline, None
        with self._on_side_stream():
            lengths = self._packed_lengths(batch)
            for name in self._input_names:
                self._feed(pipeline, name, batch[name], lengths.get(name))
            results = pipeline.run(self._stream.handle) if self._stream else pipeline.run()
            outputs = {
                name: self._to_torch(name, samples, frames, lengths.get(name))
                for name, samples in zip(self._output_names, results, strict=True)
            }
        self._pipeline = pipeline
        if self._gpu:
            self._gpu.record_stream(outputs.values(), self._gpu.current_stream())
        if throttle is not None:
            throttle.count(sum(tensor.nbytes for tensor in outputs.values()))
        return batch | outputs

    def _packed_lengths(self, batch: Batch) -> dict[str, list[int]]:
        """Return the rows of each frame, for each of a batch's packed fields."""
        keys = set(self._offset_keys.values())
        by_key = {key: np.diff(_offsets_on_host(batch[key])).tolist() for key in keys}
        return {name: by_key[key] for name, key in self._offset_keys.items()}

    def _feed(
        self, pipeline: Any, name: str, data: torch.Tensor, lengths: list[int] | None
    ) -> None:
        """Give DALI one field of a batch: stacked, or packed from frames of these `lengths`."""
        if data.dtype == torch.bool:
            data = data.view(torch.uint8)
        tensors = [data] if lengths is None else torch.split(data, lengths)
        # DALI asks CUDA for a stream whenever it is given a tensor, even one on the CPU.
        parts = [tensor if tensor.is_cuda else tensor.numpy() for tensor in tensors]
        pipeline.feed_input(
            f"field {name}",
            parts[0] if lengths is None else parts,
            layout=self._layouts.get(name),
            cuda_stream=self._stream.handle if self._stream else None,
        )

    def _to_torch(
        self, name: str, samples: Any, frames: int, lengths: list[int] | None
    ) -> torch.Tensor:
        """Copy a DALI output to a tensor: stacked, or packed again if its field came packed."""
        shapes = [tuple(shape) for shape in samples.shape()[:frames]]
        if lengths is None:
            shape = (len(samples), *shapes[0])
            fits = len(set(shapes)) == 1
        else:
            shape = (sum(lengths), *shapes[0][1:])
            fits = shapes == [(length, *shape[1:]) for length in lengths]
        if not fits or len(samples) != frames:
            need = "one shape" if lengths is None else "the lengths that they came with"
            raise ValueError(
                f"The graph gave {name!r} {len(samples)} samples with the shapes "
                f"{sorted(set(shapes))[:8]}, but a batch needs {frames} samples of {need}."
            )
        dtype = torch_dtype(np.dtype(self._dali.types.to_numpy_type(samples.dtype)).name)
        if self._gpu and self._stream:
            tensor = self._gpu.empty(shape, dtype)
            options = {"cuda_stream": ctypes.c_void_p(self._stream.handle), "non_blocking": True}
        else:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            options = {}
        if tensor.numel():
            # `tensor` owns this address. On a GPU it was allocated on the stream that copies to it,
            # so torch cannot reuse its memory before the copy has run.
            samples.copy_to_external(ctypes.c_void_p(tensor.data_ptr()), **options)
        return tensor

    def __len__(self) -> int:
        return len(self._loader)

    @property
    def epoch(self) -> int:
        """The epoch under way, as for the loader."""
        return self._loader.epoch

    @property
    def sampler(self) -> Any:
        """The loader's `sampler`: an object with `set_epoch`, for trainers that look for one."""
        return self._loader.sampler

    @property
    def batch_sampler(self) -> Iterable[Any] | None:
        """The loader's `batch_sampler`, or None."""
        return self._loader.batch_sampler

    @property
    def stats(self) -> Stats:
        """The loader's `stats`. The time that the graph takes is not in them."""
        return self._loader.stats

    def set_epoch(self, epoch: int) -> None:
        """Have the next loop give this epoch, as for the loader.

        Args:
            epoch: Its number. Naming the current epoch keeps a position that was loaded.
        """
        self._loader.set_epoch(epoch)

    def _checkpoint_conditions(self) -> list[Any]:
        """Return what must be the same for DALI's checkpoint to be used again."""
        return [self._dali.__version__, self._internals.rank, self._gpu is not None]

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's state with that of the graph's random operators. JSON can hold it."""
        state = self._loader.state_dict()
        if (checkpoint := self._checkpoint()) is not None:
            state[_STATE_KEY] = {
                "on": self._checkpoint_conditions(),
                "samples": self._most_samples,
                "checkpoint": base64.b64encode(checkpoint).decode(),
            }
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the batch after the last one handed over.

        On the same rank, kind of device and DALI version, random operators go on with exactly the
        same values. Otherwise they are seeded afresh from the position.

        Args:
            state: What `state_dict` returned, here or for a loader.
        """
        self._loader.load_state_dict(state)
        self._follow_loader(self._internals.follow_program())
        saved = state.get(_STATE_KEY)
        if saved and saved["on"] == self._checkpoint_conditions():
            self._most_samples = saved["samples"]
            self._build(base64.b64decode(saved["checkpoint"]))
        else:
            self._build()

    def close(self) -> None:
        """Let go of DALI's pipeline, and close the loader. Leaving a `with` block does so too."""
        self._pipeline = None
        self._loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _offsets_on_host(offsets: torch.Tensor) -> Array:
    """Return a packed field's offsets. From a GPU, they come without a wait where that can be."""
    if not offsets.is_cuda:
        return offsets.numpy()
    from framefeed.devices.cuda.slabs import on_host

    return on_host(offsets)


def _used_inputs(inputs: Mapping[str, Any], outputs: Iterable[Any]) -> list[str]:
    """Return the names of those input nodes that the output nodes depend on.

    Only they may be fed: DALI drops the others from its graph. It has no public way to tell which,
    so this walks back from the outputs.
    """
    reached: dict[int, object] = {}  # Operators, by id.
    pending = list(outputs)
    while pending:
        node = pending.pop()
        if isinstance(node, list):  # An operator may take a list of nodes as one input.
            pending += node
            continue
        operator, operands = _producer(node)
        if id(operator) not in reached:
            reached[id(operator)] = operator
            pending += operands
    return [name for name, node in inputs.items() if id(_producer(node)[0]) in reached]


def _producer(node: Any) -> tuple[object, Iterable[Any]]:
    """Return the operator that makes a data node, and the nodes that it takes.

    This is the only use of DALI's private names.
    """
    try:
        return node.source, node.source.inputs
    except AttributeError as error:
        raise RuntimeError(
            f"DALI {require('nvidia.dali').__version__} has no DataNode.source.inputs, which "
            "framefeed needs to find the fields that a graph uses. Upgrade framefeed, or use a "
            "DALI that has it, such as 2.4."
        ) from error
