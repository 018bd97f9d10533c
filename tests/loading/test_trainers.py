"""Real trainers, on the CPU: torchrun over loopback, Lightning and Accelerate."""

import inspect
import itertools
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler

import framefeed as ff
from tests.support import ROOT, noise, order_of, saved


@pytest.fixture
def make_loader(tmp_path):
    dataset = ff.open_frames(saved(tmp_path / "x.npy", noise((42, 3))))
    return lambda **options: ff.Loader(
        dataset, 4, **{"shuffle": True, "seed": 5, "device": "cpu", **options}
    )


def epochs_of(loader, count):
    return [batch for _ in range(count) for batch in order_of(loader)]


def torchrun(folder, run, ranks, fatal_step=0):
    """The job's exit code, and its batches step by step."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += [
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        ROOT / "tests/loading/ddp_job.py",
    ]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([*command, folder, run, str(fatal_step)], env=environment, timeout=280)
    logs = [(folder / f"{run}-{rank}.log").read_text().splitlines() for rank in range(ranks)]
    return done.returncode, [json.loads(line) for step in zip(*logs, strict=True) for line in step]


@pytest.mark.slow
def test_ddp_killed_in_mid_epoch_resumes_on_one_rank_and_on_three(tmp_path, make_loader):
    whole = order_of(make_loader())
    code, before = torchrun(tmp_path, "first", 2, fatal_step=2)
    assert (code != 0, before) == (True, whole[:4])
    assert torchrun(tmp_path, "one", 1) == (0, whole[4:])
    pieces = [whole[9][:3], whole[9][3:], whole[10][:1], whole[10][1:]]  # Two frames are too few.
    assert torchrun(tmp_path, "three", 3) == (0, whole[4:9] + pieces)


@pytest.fixture
def fit(tmp_path):
    import lightning.pytorch as lightning

    class Model(lightning.LightningModule):
        def __init__(self, counts_steps):
            super().__init__()
            self.counts_steps = counts_steps
            self.layer, self.trained, self.validated = torch.nn.Linear(3, 1), [], []

        def training_step(self, batch, _):
            self.trained.append(batch["frame_index"].tolist())
            return self.layer(batch["frames"]).square().mean()

        def validation_step(self, batch, _):
            self.validated += batch["frame_index"].tolist()

        def configure_optimizers(self):
            if self.counts_steps:  # As a learning rate schedule does.
                assert self.trainer.estimated_stepping_batches > 0
            return torch.optim.SGD(self.parameters(), 1e-6)

    def fit(
        loader, validation=None, resume=None, counts_steps=False, epochs=3, limit=None, **saving
    ):
        checkpoints = lightning.callbacks.ModelCheckpoint(
            tmp_path / "saved", save_top_k=-1, **saving
        )
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            limit_train_batches=limit,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            callbacks=[checkpoints],
            limit_val_batches=None if validation else 0,
        )
        path = resume and tmp_path / "saved" / resume
        trainer.fit(model := Model(counts_steps), loader, validation, ckpt_path=path)
        return model

    return fit


@pytest.mark.extras
@pytest.mark.parametrize("counts_steps", [False, True])
@pytest.mark.parametrize("step", [4, 11, 15])
def test_lightning_resumes_after_any_step(fit, make_loader, step, counts_steps):
    whole = epochs_of(make_loader(), 3)
    assert fit(make_loader(), every_n_train_steps=step, filename="{step}").trained == whole
    rest = fit(make_loader(), resume=f"step={step}.ckpt", counts_steps=counts_steps)
    assert rest.trained == whole[step:]


LOAD_STATES = "_load_combined_loader_states"


def fit_loop_class():
    import lightning.pytorch as lightning

    return type(lightning.Trainer(accelerator="cpu", logger=False).fit_loop)


def rename_method(monkeypatch, old):
    """Rename a method of Lightning's fit loop, as a release would: in its frames and calls too."""
    loop, new = fit_loop_class(), f"{old}_renamed"
    for method in filter(inspect.isfunction, list(vars(loop).values())):
        code = method.__code__
        names = tuple(new if name == old else name for name in code.co_names)
        own_name = new if code.co_name == old else code.co_name
        monkeypatch.setattr(method, "__code__", code.replace(co_names=names, co_name=own_name))
    monkeypatch.setattr(loop, new, getattr(loop, old), raising=False)
    monkeypatch.delattr(loop, old)


@pytest.mark.extras
def test_lightning_has_the_private_method_that_hands_states_over():
    assert callable(getattr(fit_loop_class(), LOAD_STATES))


@pytest.mark.extras
@pytest.mark.parametrize("method", ["on_advance_start", "advance"])
def test_lightning_resumes_whatever_the_calling_methods_are_named(
    fit, make_loader, monkeypatch, method
):
    rename_method(monkeypatch, method)
    whole = fit(make_loader(), every_n_train_steps=4, filename="{step}", epochs=1).trained
    rest = fit(make_loader(), resume="step=4.ckpt", counts_steps=True, epochs=1)
    assert rest.trained == whole[4:]


@pytest.mark.extras
@pytest.mark.parametrize("name", [LOAD_STATES, "fit_loop"])
def test_a_lightning_that_cannot_be_asked_for_states_trains_but_does_not_resume(
    fit, make_loader, monkeypatch, name
):
    if name == LOAD_STATES:
        rename_method(monkeypatch, name)
    else:  # All of Lightning uses this name, so it is ours that is changed.
        monkeypatch.setattr("framefeed.loading.lightning._FIT_LOOP", "fit_loop_renamed")
    saving = {"every_n_train_steps": 4, "filename": "{step}"}
    assert fit(make_loader(), epochs=1, **saving).trained == order_of(make_loader())
    with pytest.raises(RuntimeError, match=f"has no Trainer.*{name}.*could start again"):
        fit(make_loader(), resume="step=4.ckpt", counts_steps=True, epochs=1)


@pytest.mark.extras
@pytest.mark.parametrize("step", [2, 5, 7])
def test_lightning_saves_and_resumes_a_batch_sampler(fit, step):
    def make():
        dataset = ff.open_frames(noise((20, 3)))
        sampler = BatchSampler(DistributedSampler(dataset, 1, 0), 4, drop_last=False)
        return ff.Loader(dataset, batch_sampler=sampler, device="cpu")

    whole = fit(make(), every_n_train_steps=step, filename="{step}").trained
    assert len({str(batch) for batch in whole}) == 15
    assert fit(make(), resume=f"step={step}.ckpt").trained == whole[step:]


def clips(**options):
    rows = np.random.default_rng(0).integers(1, 20, 40)
    dataset = ff.concat(
        ff.open_frames([noise((1, n, 3)) for n in half]) for half in rows.reshape(2, -1)
    )
    return ff.Loader(dataset, ff.Budget(40), shuffle=True, collate="pack", device="cpu", **options)


@pytest.mark.extras
@pytest.mark.parametrize(
    "options", [{}, {"weights": [1, 3]}, {"rank": 1, "world_size": 3}, {"epoch_size": 23}]
)
def test_lightning_trains_on_all_of_a_budgets_batches_and_always_validates(
    fit, make_loader, options
):
    whole = epochs_of(clips(**options), 10)
    saving = {"every_n_train_steps": 17, "filename": "{step}"}
    model = fit(clips(**options), make_loader(shuffle=False), epochs=10, **saving)
    assert (model.trained, len(model.validated)) == (whole, 8 + 42 * 10)
    assert fit(clips(**options), resume="step=17.ckpt", epochs=10).trained == whole[17:]


@pytest.mark.extras
@pytest.mark.parametrize("renamed", [None, "advance"])
def test_lightning_is_warned_of_a_state_whose_epochs_differ_in_length(fit, monkeypatch, renamed):
    if renamed:
        rename_method(monkeypatch, renamed)
    loader = clips()
    loader.load_state_dict({**loader.state_dict(), "algorithm": "feistel-1"})
    with pytest.warns(UserWarning, match="epochs differ in length"):
        fit(loader, epochs=1)


@pytest.mark.extras
def test_lightning_is_warned_of_an_epoch_whose_frames_are_far_costlier_than_the_others(fit):
    costs = np.ones(20_000, int)
    costs[:20] = 10
    dataset = ff.open_frames({"frames": noise((20_000, 3)), "cost": costs})
    options = {"shuffle": ff.Blocks(20, 1), "epoch_size": 20, "device": "cpu"}
    loader = ff.Loader(dataset, ff.Budget(10, "cost"), **options)
    whole = order_of(ff.Loader(dataset, 20, shuffle=options["shuffle"], device="cpu"))
    loader.set_epoch(max(range(len(whole)), key=lambda epoch: costs[whole[epoch]].sum()))
    loader.sampler.set_epoch = lambda epoch: None  # Lightning would go back to epoch 0.
    with pytest.warns(UserWarning, match="more batches than the others"):
        assert sum(map(len, fit(loader, epochs=1).trained)) == 20


@pytest.mark.extras
@pytest.mark.filterwarnings("error:.*epochs differ in length")
def test_lightning_trains_on_every_frame_of_a_part_that_grows(fit):
    growing = ff.open_frames([noise((60, 1, 3)), noise((10, 9, 3))])
    dataset = ff.concat([growing, ff.open_frames(noise((2, 1, 3)))])
    loader = ff.Loader(dataset, ff.Budget(9), weights=[1, 11], collate="pack", device="cpu")
    trained = list(itertools.chain(*fit(loader, epochs=12).trained))
    assert (len(trained), set(trained)) == (12 * 72, set(range(72)))


@pytest.mark.extras
@pytest.mark.parametrize("limit", [1, 3])
def test_lightning_takes_the_start_of_each_epoch_under_a_limit(fit, make_loader, limit):
    loader = make_loader()
    expected = [batch for _ in range(3) for batch in order_of(loader)[:limit]]
    assert fit(make_loader(), make_loader(), limit=limit).trained == expected


@pytest.mark.extras
def test_lightning_resumes_at_the_end_of_an_epoch_and_validates_on_every_frame(fit, make_loader):
    whole = epochs_of(make_loader(), 3)
    model = fit(make_loader(), make_loader(shuffle=False), filename="{epoch}")
    assert (model.trained, model.validated) == (whole, [*range(8), *list(range(42)) * 3])
    assert (
        fit(make_loader(), make_loader(shuffle=False), resume="epoch=0.ckpt").trained == whole[11:]
    )


@pytest.mark.extras
@pytest.mark.parametrize("budget", [False, True])
def test_accelerate_saves_and_restores_the_position(tmp_path, make_loader, budget):
    import accelerate

    make_loader = clips if budget else make_loader

    def prepared():
        accelerator = accelerate.Accelerator(cpu=True)
        model, loader = accelerator.prepare(torch.nn.Linear(3, 1), make_loader())
        accelerator.register_for_checkpointing(loader)
        return accelerator, model, loader

    accelerator, model, loader = prepared()
    for batch in itertools.islice(loader, 5):
        accelerator.backward(model(batch["frames"]).sum())
    accelerator.save_state(tmp_path / "saved")
    accelerator, _, loader = prepared()
    accelerator.load_state(tmp_path / "saved")
    assert epochs_of(loader, 2) == epochs_of(make_loader(), 2)[5:]
