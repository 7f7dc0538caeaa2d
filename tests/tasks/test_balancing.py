import math

import numpy as np
import pytest
import torch

from unite.tasks import WEIGHTINGS


def weigh(weighting, values, epoch=0):
    losses = torch.tensor(values, requires_grad=True)
    total, weights = weighting(losses, None, epoch)
    total.backward()
    torch.testing.assert_close(weights, losses.grad)
    return total.item(), weights.tolist()


@pytest.mark.parametrize("name", ["fixed", "uncertainty", "dwa", "geometric"])
def test_contract(name):
    """Weights are the total's derivatives, void tasks do no harm, and the state is complete."""
    weighting, course = WEIGHTINGS[name](3), torch.rand(12, 3) * (torch.rand(12, 3) < 0.7)
    course[:2] = 0
    for step, losses in enumerate(course.tolist()):
        copy = WEIGHTINGS[name](3)
        copy.load_state_dict(weighting.state_dict())
        total, weights = weigh(weighting, losses, step // 2)
        assert (total, weights) == weigh(copy, losses, step // 2)
        assert all(map(math.isfinite, [total, *weights]))
        assert total > 0 or step < 2 or not any(losses)


def test_fixed_and_geometric():
    assert weigh(WEIGHTINGS["fixed"](2), [2.0, 8.0]) == (10, [1, 1])
    total, weights = weigh(WEIGHTINGS["geometric"](3), [2.0, 0.0, 8.0])
    assert [total, *weights] == pytest.approx([4, 1, 0, 0.25])


def test_uncertainty_settles_at_the_inverse_losses_and_ignores_a_void_task():
    weighting = WEIGHTINGS["uncertainty"](3)
    sgd = torch.optim.SGD(weighting.parameters(), lr=0.3)
    for _ in range(99):
        sgd.zero_grad()
        total, weights = weigh(weighting, [4.0, 0.5, 0.0])
        sgd.step()
    assert weights == pytest.approx([0.25, 2, 1], abs=1e-4)
    assert total == pytest.approx(2 + math.log(4) + math.log(0.5))


def test_dwa_follows_the_last_two_epochs_means():
    weighting, epochs = WEIGHTINGS["dwa"](2), torch.rand(5, 3, 2).numpy() + 0.1
    for epoch, batches in enumerate(epochs):
        expected = np.ones(2)
        if epoch >= 2:
            powers = np.exp(epochs[epoch - 1].mean(0) / epochs[epoch - 2].mean(0) / 2)
            expected = 2 * powers / powers.sum()
        for losses in batches:
            total, weights = weigh(weighting, losses.tolist(), epoch)
            assert [total, *weights] == pytest.approx([expected @ losses, *expected], rel=1e-5)
        weigh(weighting, [0.0, 0.0], epoch)  # a void batch is no part of the mean
