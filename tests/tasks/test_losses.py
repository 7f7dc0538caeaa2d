"""The training losses that differ from validation's."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from unite.tasks import KINDS, LOSSES
from unite.tasks.losses import mean_losses


def task(name, **options):
    return {name: KINDS[name](name, **options)}


@given(power=st.floats(0, 1), seed=st.integers(0, 99))
def test_balanced_classes_equal_torchs_weighted_cross_entropy_in_each_image(power, seed):
    torch.manual_seed(seed)
    output, label = torch.randn(3, 4, 9, 11), (5 * torch.rand(3, 9, 11) ** 3).byte()
    label[label == 4], label[2] = 255, 255
    total = 0
    for logits, classes in zip(output[:2].double(), label.long(), strict=False):
        areas = classes.flatten().bincount(minlength=4)[:4].double()
        weights = (areas / 99 + 0.004) ** -power
        total += areas.sum() * F.cross_entropy(
            logits[None], classes[None], weights, ignore_index=255
        )
    balanced = task("seg", class_names="abcd", class_balance=power)
    loss = mean_losses(balanced, {"seg": output}, {"seg": label})
    assert loss.item() == pytest.approx(float(total / (label != 255).sum()), rel=1e-5)


@pytest.mark.parametrize("degrees", [0, 20, 90, 180])
def test_the_chord_of_a_known_angle(degrees):
    angle, label = math.radians(degrees), torch.zeros(1, 3, 1, 2)
    label[0, 0, 0, 0] = 1  # the other pixel is invalid
    vector = torch.tensor([3 * math.cos(angle), 0, 3 * math.sin(angle)], requires_grad=True)
    output = vector[None, :, None, None].expand(1, 3, 1, 2)
    (tasks := task("normal"))["normal"].loss = LOSSES["chord"]()
    loss = mean_losses(tasks, {"normal": output}, {"normal": label})
    assert loss.item() == pytest.approx(math.hypot(2 * math.sin(angle / 2), 0.01), rel=1e-5)
    assert torch.autograd.grad(loss, vector)[0].isfinite().all()


@given(stride=st.integers(1, 50), height=st.integers(2, 40), width=st.integers(2, 40))
def test_thinned_labels_stay_within_half_a_pixel_of_their_outputs(stride, height, width):
    label = 1.0 + torch.arange(height)[:, None] + torch.arange(width)
    corners = label[None, None, :: height - 1, :: width - 1]
    loss = mean_losses(task("depth"), {"depth": corners}, {"depth": label[None]}, stride=stride)
    exact = (height - 1) % stride == (width - 1) % stride == 0
    assert loss.item() < (1e-4 if exact else 0.5)


@given(seed=st.integers(0, 99))
def test_the_dice_term_is_the_mean_over_the_batchs_classes(seed):
    torch.manual_seed(seed)
    output, label = torch.randn(3, 5, 9, 11), (5 * torch.rand(3, 9, 11) ** 3).byte()
    label[label == 4] = 255
    shares, classes = output.double().softmax(1).movedim(1, -1)[label < 255], label[label < 255]
    dice = [
        2 * shares[classes == c, c].sum() / (shares[:, c].sum() + (classes == c).sum() + 1)
        for c in classes.unique().tolist()
    ]
    plain, both, void = (
        mean_losses(task("seg", class_names="abcde", dice=d), {"seg": output}, {"seg": own}).item()
        for d, own in ((0, label), (3, label), (3, torch.full_like(label, 255)))
    )
    assert both - plain == pytest.approx(3 * (1 - float(sum(dice)) / len(dice)), rel=1e-5)
    assert void == 0
