"""The order of frames: a pure function of seed, epoch and position. It knows nothing about files.

Saved loader states name their algorithm. Any change to what these modules return needs a new name,
and the old behaviour has to stay available under the old one.
"""

ALGORITHM = "feistel-1"
STEADY_ALGORITHM = "feistel-1-steady"
"""The same, with a budget's epochs brought to one length."""
