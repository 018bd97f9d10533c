"""`Loader` and `Feed`, and the engine that loads chunks of batches for both.

- `loader` and `feed` are the public classes, and `options` checks the arguments that they share.
- `placement` holds their engine, on the GPU that `gpu_choice` picks.
- `engine` loads each chunk on a thread: it plans it, runs an executor, and then the `transforms`.
  It sizes chunks by their `footprint`, may first make the data `resident` (for patches,
  `resident_boxes`), and on a GPU waits for the `throttle`. `stats` counts what it has loaded, and
  the consumer's waiting.
- Only a `Loader` has epochs. Its `schedule` gives their batches, `chunking` cuts those into chunks,
  `prefetch` loads them ahead, and `next_epoch` does so before their epoch. The `cursor` follows the
  loop, and `checkpoint` saves its place. `advice` warns of a shuffle that is slow, and `lightning`
  knows that trainer's insides.
- A schedule is made from the options in `ordering`, the frames' costs under `budgets`, and the
  `patch_regions` of a shuffle in runs. `sampling` follows a user's `batch_sampler` instead.

Nothing here imports `framefeed.devices.cuda` until a GPU is to be used.
"""
