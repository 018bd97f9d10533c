"""The order of frames: a pure function of seed, epoch and position. It knows nothing about files.

Start at epoch.py, which says which frames each batch of an epoch has. It permutes with shuffle.py,
mixes parts with mixing.py, and fills budgets with budget.py. endless.py has the epochs of an
`epoch_size`, steady.py gives epochs one length, and share.py deals the batches to ranks.
For patches, regions.py says which of them `Blocks` keeps together.

Saved loader states name their algorithm. Any change to the frames that come after a position, or to
their order, needs a new name, and the old behaviour has to stay available under the old one.
"""

ALGORITHM = "feistel-1"
"""The name that saved states have for this order."""
STEADY_ALGORITHM = "feistel-1-steady"
"""The same, with a budget's epochs brought to one length."""
BOUNDED_ALGORITHM = "feistel-1-bounded"
"""The same, with a length that also holds for weights without a shuffle."""
ENDLESS_ALGORITHM = "feistel-1-endless"
"""The name for epochs that take turns along one endless order."""
