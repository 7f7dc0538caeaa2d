from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.support.models import as_if_trained, network
from unite.building import build
from unite.building.resolve import resolve
from unite.modules import Predictor, predictor
from unite.modules.windows import cover
from unite.settings.layers import Layer


class Pixelwise(nn.Module):
    """Gives its input back, and notes the sizes that it saw."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def head_outputs(self, image, frozen):
        self.seen.append(tuple(image.shape[2:]))
        return {"x": image.double()}


@pytest.mark.parametrize(
    ("short_side", "size", "working"),
    [(0, (40, 50), (40, 50)), (33, (99, 66), (50, 33)), (0, (4, 8), (32, 64))],
)
def test_it_works_at_its_resolution_and_answers_at_the_images(short_side, size, working):
    net = Pixelwise()
    output = Predictor(net, short_side)(torch.zeros(1, 3, *size, dtype=torch.uint8))
    assert (net.seen, output["x"].shape[2:]) == ([working], size)


@given(st.integers(32, 300), st.integers(1, 900), st.integers(32, 99), st.floats(0, 0.89))
def test_windows_cover_every_pixel_once(source, target, length, overlap):
    windows, total = cover(source, target, length, overlap), torch.zeros(target)
    for window in windows:
        total[list(window.target)] += window.weights
    torch.testing.assert_close(total, torch.ones(target))
    for left, right in pairwise(windows):
        assert left.source.stop - right.source.start > overlap * length - 1


@given(size=st.tuples(st.integers(32, 99), st.integers(32, 99)), strip=st.integers(1, 9999))
def test_windows_and_strips_put_every_pixel_in_its_place(size, strip):
    net, image = Pixelwise(), 255 * torch.rand(2, 3, *size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(predictor, "_STRIP_PIXELS", strip)
        output = Predictor(net, window=(32, 40), mirror=True)(image)["x"]
    torch.testing.assert_close(output.float(), image, atol=1e-3, rtol=0)
    assert set(net.seen) == {(32, min(size[1], 40))}
    assert len(net.seen) == 2 * len(cover(size[0], 1, 32, 0.25)) * len(cover(size[1], 1, 40, 0.25))


def test_windows_of_a_resized_image_stay_in_place():
    ramp = (torch.arange(150.0)[:, None] + torch.arange(210.0)).expand(1, 3, -1, -1)
    output = Predictor(Pixelwise(), 70, window=(32, 32), scales=(1, 1.5))(ramp)["x"]
    assert (output - ramp).abs().max() < 2.5  # a working pixel is 2.1 of the image's


@pytest.mark.parametrize("window", [[-1, -1], [1024, 1024]])
@pytest.mark.parametrize(("protocol", "channel"), [("geometric", 0), ("geometric", 2), ("nddr", 0)])
@torch.no_grad()
def test_mirrors_and_scales_are_averaged_as_each_task_needs(protocol, channel, window, monkeypatch):
    monkeypatch.setattr(predictor, "_STRIP_PIXELS", 300)
    settings = {"MTL.TASKS": ["seg", "normal", "depth"], "NORMAL_PROTOCOL": protocol}
    settings |= {"INFERENCE": {"MIRROR": True, "SCALES": [1, 1.5], "WINDOW": window}}
    settings["LABELS.NORMAL_X_CHANNEL"] = channel
    net = as_if_trained(network("Mini", **settings).double())
    image = 255 * torch.rand(1, 3, 40, 54, dtype=torch.float64)
    expected = dict.fromkeys(settings["MTL.TASKS"], 0)
    for scale in (1, 1.5):
        view = F.interpolate(image, scale_factor=scale, mode="bilinear", antialias=True)
        plain, mirrored = net(view, (40, 54)), net(view.flip(3), (40, 54))
        mirrored["normal"][:, channel] *= -1 if protocol == "geometric" else 1
        for task in expected:
            both = plain[task] + mirrored[task].flip(3)
            expected[task] += both * (scale if task == "depth" else 1) / 4
    torch.testing.assert_close(
        build.predictor(resolve([Layer(settings, "test")]), net)(image), expected
    )
