"""Any mix of patches, subsets, joins, ops, pickles, peeks, breaks, resumes and closes.

All is held against NumPy.
"""

import pickle
import tempfile
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, initialize, rule

import framefeed as ff
from tests.datasets.patches.cutting import STORAGES, cut, grid

SHAPE, MOST_FRAMES = (4, 4), 60
STORED = np.arange(7 * 16).reshape(7, *SHAPE) % 50
TEMPLATE = np.arange(36, dtype=np.float32).reshape(6, 6)


def _padded(frames):
    padded = np.tile(TEMPLATE, (len(frames), 1, 1))
    padded[:, 1:5, 1:5] = frames
    return padded[:, :4, :4]


# Each keeps the frames' shape, and is exact in float32.
OPS = {
    "scale": ([ff.Scale(-1, 3)], lambda x: 3 - x),
    "gain": ([ff.Scale(np.eye(4), 1)], lambda x: x * np.eye(4) + 1),
    "clip": ([ff.Clip(2, 40)], lambda x: x.clip(2, 40)),
    "orient": ([ff.Orient(True, transpose=True)], lambda x: x[:, ::-1].swapaxes(1, 2)),
    "pad": ([ff.Pad((1, 1, 1, 1), TEMPLATE), ff.Crop((0, 4, 0, 4))], _padded),
}


def _send(thing):
    """As multiprocessing sends it to another process, with torch's own rules for tensors."""
    return pickle.loads(ForkingPickler.dumps(thing))


COPIERS = st.sampled_from(
    [_send, *(lambda x, p=p: pickle.loads(pickle.dumps(x, p)) for p in range(6))]
)
BUDGETS = st.builds(ff.Budget, st.integers(4, 20), st.just("frames"))
LIMITS = st.lists(st.integers(1, 4) | BUDGETS, min_size=1)


class Data(NamedTuple):
    dataset: ff.Dataset
    frames: np.ndarray

    def check(self):
        assert len(self.dataset) == len(self.frames)
        found = [
            item["frames"].numpy() for item in self.dataset.__getitems__(range(len(self.frames)))
        ]
        np.testing.assert_array_equal(np.reshape(found, self.frames.shape), self.frames)


class Reading:
    """A loader, and where a program that follows the manual expects it to be."""

    def __init__(self, data, options):
        self.data, self.options, self.loader = data, options, self._made(data, options)
        self.epoch = self.start = self.position = self.peeks = 0
        self.is_left = False

    @staticmethod
    def _made(data, options):
        return ff.Loader(data.dataset, device="cpu", **options)

    def order(self):
        """From a loader that nothing else has happened to, over a plain array."""
        with self._made(Data(ff.open_frames(self.data.frames), None), self.options) as plain:
            plain.set_epoch(self.epoch)
            order = [batch["frame_index"].tolist() for batch in plain]
        count, size = len(self.data.frames), self.options["epoch_size"]
        drawn = np.bincount([i for batch in order for i in batch], minlength=count)
        assert drawn.sum() == (size or count)
        if size is None or not self.options["shuffle"]:
            turn = np.arange(drawn.sum()) + self.epoch * (size or 0)
            assert drawn.tolist() == np.bincount(turn % max(count, 1), minlength=count).tolist()
        return order

    def check(self, batch, indices):
        assert batch["frame_index"].tolist() == indices
        np.testing.assert_array_equal(batch["frames"].numpy(), self.data.frames[indices])

    def take(self, steps, peek_at):
        before = (self.epoch, self.start, self.position) if self.is_left else None
        if self.is_left:
            self.epoch, self.start = self.epoch + 1, 0
        order, self.position = self.order(), self.start
        for step, batch in enumerate(self.loader):
            self.check(batch, order[self.position])
            self.position += 1
            if step == peek_at and self.start + 1 < len(order) and self.position < len(order):
                self.check(next(iter(self.loader)), order[self.start])
            if step + 1 == steps:
                break
        else:
            assert self.position == len(order)
        is_peek = steps == 1 and bool(order)
        if is_peek and before:
            self.epoch, self.start, self.position = before
        elif self.position == len(order):
            self.epoch, self.start, self.position, self.is_left = self.epoch + 1, 0, 0, False
        elif not is_peek:
            self.is_left = self.options["shuffle"] or self.options["epoch_size"] is not None
        self.peeks = self.peeks + 1 if is_peek else 0
        state = self.loader.state_dict()
        assert (self.loader.epoch, state["position"]) == (self.epoch, self.position)

    def resume(self):
        state = self.loader.state_dict()
        self.loader.close()
        self.loader, self.start = self._made(self.data, self.options), self.position
        self.loader.load_state_dict(state)
        self.is_left = False


class Program(RuleBasedStateMachine):
    data, readings = Bundle("data"), Bundle("readings")

    def __init__(self):
        super().__init__()
        self._folder, self._alive = tempfile.TemporaryDirectory(), []

    def _kept(self, dataset, frames):
        """Every dataset is read as it is made and again at the end, so that nothing spoils it."""
        self._alive.append(Data(dataset, frames))
        self._alive[-1].check()
        return self._alive[-1]

    @initialize(target=data, dtype=st.sampled_from(["<f4", ">f4", "<u2"]), on_disk=st.booleans())
    def open(self, dtype, on_disk):
        sources = np.split(STORED.astype(dtype), [3])
        if on_disk:
            np.save(path := Path(self._folder.name, "first.npy"), sources[0])
            sources[0] = path
        # With the fields that patches have, so that the two can be joined.
        labels = {"patch_start": np.zeros((len(STORED), 2), int), "patch_part": np.arange(7)}
        return self._kept(ff.open_frames({"frames": sources, **labels}), STORED)

    @rule(
        target=data,
        storage=st.sampled_from(list(STORAGES)),
        columns=st.sampled_from([slice(4), slice(None), [6, 0, 1, 3, 3]]),
        rows=st.sampled_from([4, [0, 1, 3, 7]]),
        step=st.integers(2, 5),
    )
    def open_patches(self, storage, columns, rows, step):
        image = STORED.reshape(16, 7).astype(">u2")
        source = STORAGES[storage](Path(tempfile.mkdtemp(dir=self._folder.name)), image)
        dataset = ff.open_patches(source, (rows, 4), step=step, select=np.s_[:, columns])
        left = image[:, columns].astype(int)
        return self._kept(dataset, cut(left, (rows, 4), grid(left.shape, (rows, 4), step)))

    @rule(target=data, given=data, draw=st.data())
    def subset(self, given, draw):
        count = len(given.frames)
        picks = st.lists(st.integers(-count, count - 1), min_size=1) if count else st.nothing()
        chosen = draw.draw(st.slices(count) | picks)
        return self._kept(given.dataset.subset(chosen), given.frames[chosen])

    @rule(target=data, first=data, second=data)
    def concat(self, first, second):
        joined = ff.concat([first.dataset, second.dataset]).subset(slice(MOST_FRAMES))
        return self._kept(joined, np.concatenate([first.frames, second.frames])[:MOST_FRAMES])

    @rule(target=data, given=data, name=st.sampled_from(list(OPS)))
    def transform(self, given, name):
        ops, model = OPS[name]
        return self._kept(given.dataset.transform("frames", *ops), model(given.frames))

    @rule(target=data, given=data, copier=COPIERS)
    def copy(self, given, copier):
        return self._kept(copier(given.dataset), given.frames)

    @rule(
        target=readings,
        given=data,
        size=st.integers(1, 4) | LIMITS,
        epoch_size=st.none() | st.integers(1, 20),
        shuffle=st.booleans(),
        resident=st.booleans(),
    )
    def make_loader(self, given, size, epoch_size, shuffle, resident):
        options = {"batch_size": size, "shuffle": shuffle, "resident": resident}
        return Reading(given, options | {"epoch_size": epoch_size if len(given.frames) else None})

    @rule(
        reading=readings, steps=st.none() | st.integers(1, 4), peek_at=st.none() | st.integers(0, 2)
    )
    def iterate(self, reading, steps, peek_at):
        reading.take(steps if reading.peeks < 16 else None, peek_at)  # More would count as loops.

    @rule(reading=readings)
    def resume(self, reading):
        reading.resume()

    @rule(reading=readings, copier=COPIERS)
    def copy_loader(self, reading, copier):
        reading.loader, reading.position = copier(reading.loader), reading.start

    @rule(reading=consumes(readings))
    def close(self, reading):
        reading.loader.close()
        with pytest.raises(RuntimeError, match="closed"):
            next(iter(reading.loader))

    def teardown(self):
        for data in self._alive:
            data.check()
        self._folder.cleanup()


Program.TestCase.settings = settings(max_examples=60, stateful_step_count=25)
TestProgram = pytest.mark.slow(Program.TestCase)
