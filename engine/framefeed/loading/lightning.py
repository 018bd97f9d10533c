"""All that a Loader knows of Lightning, and the one private name of it that is used.

Lightning gives a loader no handle on the trainer, so that is looked for among the callers, by its
public class. No method's name takes part in the search. Under another trainer nothing happens.
"""

import inspect
import sys
from traceback import walk_stack
from typing import Any

from framefeed.base.warn import warn

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FIT_LOOP = "fit_loop"
_LOAD_STATES = "_load_combined_loader_states"
"""The method of that loop which hands a checkpoint's states to the loaders, if it still has any."""


def _calling_trainer() -> Any:
    """Return the Lightning `Trainer` that is among this thread's callers, or None."""
    packages = [sys.modules.get(name) for name in _PACKAGES]
    classes = tuple(each.Trainer for each in packages if each and hasattr(each, "Trainer"))
    if not classes:
        return None
    for frame, _ in walk_stack(inspect.currentframe()):
        # Reading `f_locals` leaves a copy with the frame, which would keep a user's batches alive.
        if frame.f_globals.get("__name__", "").startswith(_PACKAGES):
            owner = frame.f_locals.get("self")
            if isinstance(owner, classes):
                return owner
    return None


def finish_resuming() -> None:
    """At the start of an epoch, have Lightning hand over the saved states that it still holds.

    It does that while setting loaders up. A model that reads `estimated_stepping_batches` makes it
    set them up before the checkpoint is read, and the epoch would start again from its beginning.

    Raises:
        RuntimeError: Training is resumed from a checkpoint, and this Lightning cannot be asked.
    """
    trainer = _calling_trainer()
    if trainer is None or not trainer.training:
        return
    load_states = getattr(getattr(trainer, _FIT_LOOP, None), _LOAD_STATES, None)
    if load_states is not None:
        load_states()
    elif trainer.ckpt_path is not None:
        raise RuntimeError(
            f"This Lightning has no Trainer.{_FIT_LOOP}.{_LOAD_STATES}, which framefeed needs to "
            "resume a Loader from a checkpoint. Without it the epoch could start again from its "
            "first batch. Upgrade framefeed, or use a Lightning that has it, such as 2.6."
        )


def warn_of_uneven_epoch(*, is_endless: bool) -> None:
    """Warn that this epoch may have another length than the others, if Lightning is fitting."""
    trainer = _calling_trainer()
    if trainer is None or trainer.state.fn != "fit":
        return
    if is_endless:
        warn(
            "This epoch's frames are unusually large, so it has more batches than the others. "
            "Lightning asks for the length once, so it may skip the last ones. A larger epoch_size "
            "or shuffle=True makes epochs more alike."
        )
    else:
        warn(
            "This run goes on with the order of an older release's state, in which a Budget's "
            "epochs differ in length. Lightning asks for the length once, so it may skip "
            "validation or batches. Resume from the end of an epoch to get epochs of one length."
        )
