"""What `inspect --plot` draws for images, channels and volumes."""

import numpy as np
import pytest

from tests.cli.test_commands import framefeed
from tests.support import noise, saved

pytestmark = pytest.mark.extras


@pytest.fixture
def drawn(tmp_path, monkeypatch):
    """Gives Matplotlib's images for an array, by their titles."""
    from matplotlib.figure import Figure

    def draw(array):
        figures = []
        monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
        framefeed("inspect", saved(tmp_path / "a.npy", array), "--plot", tmp_path / "a.png")
        return {axes.get_title(): axes.images[0] for axes in figures[0].axes if axes.images}

    return draw


def test_a_volume_is_sliced_along_each_axis(drawn):
    volume = noise((1, 40, 36, 38))
    images = drawn(volume)
    expected = {
        "Frame 0 [20, :, :]": volume[0, 20],
        "Frame 0 [:, 18, :]": volume[0, :, 18],
        "Frame 0 [:, :, 19]": volume[0, :, :, 19],
    }
    assert images.keys() == expected.keys()
    for title, plane in expected.items():
        np.testing.assert_array_equal(images[title].get_array(), plane)


@pytest.mark.parametrize("last", [False, True])
def test_each_channel_has_a_panel_and_a_scale_of_its_own(drawn, last):
    frames = noise((3, 5, 8, 9)) + 1000 * np.arange(5)[:, None, None]
    images = drawn(np.moveaxis(frames, 1, -1) if last else frames)
    assert len(images) == 5
    for channel, plane in enumerate(frames[1]):
        image = images[f"Frame 1 [:, :, {channel}]" if last else f"Frame 1 [{channel}, :, :]"]
        np.testing.assert_array_equal(image.get_array(), plane)
        assert image.get_clim() == (plane.min(), plane.max())


@pytest.mark.parametrize("shape", [(3, 16, 16), (3, 2, 16, 16)])
def test_hot_and_dead_pixels_and_nan_do_not_set_the_scale(drawn, shape):
    frames = noise(shape)
    frames[..., 3, 3], frames[..., 9, 9], frames[..., :2] = 1e9, -1e9, np.nan
    frames[1, ..., 5, 5] = 1e7
    for image in drawn(frames).values():
        assert 0 <= image.norm.vmin < 30 and 70 < image.norm.vmax <= 100


def test_sparse_counts_show_beside_a_hot_pixel(drawn):
    frames = (noise((50, 400, 400)) < 0.02).astype("u2")
    frames[:, 7, 7] = 60000
    images = drawn(frames)
    assert images["Mean of 50 frames"].norm.vmax < 0.1
    image = images["Frame 0"]
    assert image.get_clim() == (0, 1)
    np.testing.assert_array_equal(image.get_array(), frames[0].reshape(100, 4, 100, 4).max((1, 3)))
