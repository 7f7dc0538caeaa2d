"""Depth and normals in the strips where a sensor gives no label."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from unite.tasks import Depth, Normal, Seg
from unite.tasks.gaps import filled, gap_gradients
from unite.tasks.losses import mean_losses


@given(st.integers(1, 40), st.integers(1, 40), st.floats(0, 1), st.integers(0, 99))
def test_filling_keeps_the_labels_and_stays_within_their_range(height, width, share, seed):
    draws = torch.Generator().manual_seed(seed)
    values = 1 + torch.rand(1, 1, height, width, generator=draws)
    known = torch.rand(values.shape, generator=draws) < share
    result = filled(values, known.float())
    assert torch.equal(result[known], values[known])
    low, high = (values[known].min(), values[known].max()) if known.any() else (0, 0)
    assert low - 1e-5 <= result.min() <= result.max() <= high + 1e-5


@pytest.mark.parametrize(
    ("task", "left", "right", "limit"),
    [(Depth("depth"), [2.0], [4.0], 5), (Normal("normal"), [0.0, -1, 0], [1.0, 0, 0], 5)],
    ids=["depth", "normal"],
)
def test_a_blind_strip_continues_the_walls_below_it(task, left, right, limit):
    """Each output is a free parameter, so only the gaps' own gradient can move the strip."""
    truth = (
        torch.tensor([left, right]).T.repeat_interleave(64, 1)[None, :, None].repeat(1, 1, 64, 1)
    )
    label = truth.clone()
    label[:, :, :12] = 0
    truth, label = (x.squeeze(1) for x in (truth, label))
    output = torch.full((1, task.n_outputs, 9, 17), 1.0 if label.ndim == 4 else 9.0)
    optimiser = torch.optim.Adam([output.requires_grad_()], 0.2, betas=(0.8, 0.9))
    tasks, outputs, labels = {task.name: task}, {task.name: output}, {task.name: label}
    for step in range(120):
        optimiser.param_groups[0]["lr"] = 0.2 * (1 - step / 120)
        optimiser.zero_grad()
        zeros = gap_gradients(tasks, outputs, labels, 0.1)
        (mean_losses(tasks, outputs, labels) + zeros).sum().backward()
        optimiser.step()
    assert zeros.tolist() == [0]
    errors = task.errors(task.predict(output.detach())[..., :1, ::16], truth[..., :1, ::127])
    assert errors.max() < limit  # in percent, or in degrees


def test_classes_labelled_pixels_and_images_with_no_label_get_no_gradient():
    tasks = {"seg": Seg("seg", ["a", "b"]), "depth": Depth("depth")}
    outputs = {"seg": torch.rand(2, 2, 8, 8), "depth": torch.rand(2, 1, 8, 8).requires_grad_()}
    labels = {"seg": torch.full((2, 8, 8), 255), "depth": torch.zeros(2, 8, 8)}
    labels["depth"][0] = 3
    outputs["seg"].requires_grad_()
    gap_gradients(tasks, outputs, labels, 0.1).sum().backward()
    assert outputs["seg"].grad is None
    assert not outputs["depth"].grad.any()
