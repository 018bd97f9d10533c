"""The GPU's code cannot break a program that runs on the CPU."""

import pytest

from tests.support import run_python


@pytest.mark.slow
def test_importing_and_a_cpu_epoch_load_no_cuda_code():
    run_python(
        """
        import sys
        import numpy as np
        import framefeed as ff, framefeed.dali
        dataset = ff.open_frames(np.zeros((8, 3)))
        for device in ("cpu", "auto"):
            loader = ff.Loader(dataset, 4, shuffle=True, device=device, batch_transforms=[dict])
            assert len(list(loader)) == 2
        ff.Feed(dataset, resident=True).load_batches([[0]])
        prefixes = "framefeed.devices.cuda", "framefeed.loading.throttle", "framefeed.routes.direct"
        loaded = [name for name in sys.modules if name.startswith(prefixes)]
        assert not loaded, loaded
        """,
        env={"CUDA_VISIBLE_DEVICES": ""},
    )
