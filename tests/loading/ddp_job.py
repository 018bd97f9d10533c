"""A DDP training job for torchrun: FOLDER, and the step after which it kills itself (0: none)."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import framefeed as ff


def main(folder, run, fatal_step):
    # Made before the process group, as it often is.
    loader = ff.Loader(ff.open_frames(folder / "x.npy"), 4, shuffle=True, seed=5, device="cpu")
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    if (folder / "state.json").exists():
        loader.load_state_dict(json.loads((folder / "state.json").read_text()))
    for step, batch in enumerate(loader, 1):
        model(batch["frames"]).sum().backward()
        with open(folder / f"{run}-{dist.get_rank()}.log", "a") as log:
            print(batch["frame_index"].tolist(), file=log)
        if step == fatal_step:
            if dist.get_rank() == 0:
                (folder / "state.json").write_text(json.dumps(loader.state_dict()))
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
