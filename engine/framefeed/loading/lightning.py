"""The two places where a Loader has to know that Lightning is calling it.

Lightning gives a loader no handle on the trainer, so its loop is looked for among the callers.
With another trainer, or a Lightning that has renamed these methods, nothing happens.
"""

import inspect
import warnings
from traceback import walk_stack
from typing import Any

_LOAD_STATES = "_load_combined_loader_states"


def _calling_loop(method: str) -> Any:
    frames = (frame for frame, _ in walk_stack(inspect.currentframe()))
    owners = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == method)
    return next((owner for owner in owners if hasattr(owner, _LOAD_STATES)), None)


def finish_resuming() -> None:
    """At the start of an epoch, have Lightning hand over the saved states that it still holds.

    It does that while setting loaders up. A model that reads `estimated_stepping_batches` makes it
    set them up before the checkpoint is read, and the epoch would start again from its beginning.
    """
    if (loop := _calling_loop("on_advance_start")) is not None:
        getattr(loop, _LOAD_STATES)()


def warn_of_uneven_epoch() -> None:
    if _calling_loop("advance") is not None:
        warnings.warn(
            "This Budget's epochs differ in length. Lightning asks for the length once, so it may "
            "skip validation or batches. Epochs have one length with shuffle=True, except in a run "
            "resumed in mid-epoch from a state whose algorithm is 'feistel-1'.",
            stacklevel=4,
        )
