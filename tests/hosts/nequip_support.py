"""What NequIP's configurations in these tests name as a `_target_`."""

import json
from pathlib import Path

import lightning


class Recorder(lightning.Callback):
    """Saves each batch's energies, which tell its frames, the model's settings and the metrics."""

    def __init__(self, folder):
        self.folder, self.seen = Path(folder), {"train": [], "val": [], "test": []}

    def _note(self, stage, trainer, batch):
        self.seen[stage].append([trainer.current_epoch, batch["total_energy"].ravel().tolist()])

    def on_train_batch_start(self, trainer, module, batch, *_):
        self._note("train", trainer, batch)

    def on_validation_batch_start(self, trainer, module, batch, *_):
        if not trainer.sanity_checking:
            self._note("val", trainer, batch)

    def on_test_batch_start(self, trainer, module, batch, *_):
        self._note("test", trainer, batch)

    def teardown(self, trainer, module, stage):
        self.seen["model"] = module.hparams["model"]
        self.seen |= {name: float(value) for name, value in trainer.callback_metrics.items()}
        (self.folder / f"rank{trainer.global_rank}.json").write_text(json.dumps(self.seen))


def stretch(frame):
    """A user's transform, which is right only for a single frame."""
    return frame | {"pos": 1.2 * (frame["pos"] - frame["pos"].mean(0))}
