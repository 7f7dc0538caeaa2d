"""The methods for gradients, against their papers' definitions in float64."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize, nnls
from torch import nn

from unite.tasks import WEIGHTINGS
from unite.tasks.shared_parameters import SharedParameters

pytest.importorskip("torchjd")


def onto_the_dual_cone(x, rows):
    return x + nnls(rows.T, -x)[0] @ rows


def solved(cost, start, **constraints):
    return minimize(cost, start, method="SLSQP", tol=1e-14, constraints=constraints or ()).x


def pcgrad(rows):
    """It draws the orders that the method draws."""
    torch.manual_seed(0)
    total = 0
    for i, x in enumerate(rows):
        for j in torch.randperm(len(rows)).tolist():
            x = x - (j != i) * min(x @ rows[j], 0) * rows[j] / (rows[j] @ rows[j])
        total += x
    return total


def cagrad(rows):
    mean = rows.mean(0)

    def slack(x):  # x is the direction, and then the least gain of a task
        return [*(rows @ x[:-1] - x[-1]), 0.4**2 * mean @ mean - ((x[:-1] - mean) ** 2).sum()]

    return solved(lambda x: -x[-1], [*mean, (rows @ mean).min()], type="ineq", fun=slack)[:-1]


def mgda(rows):
    heavy = 1e4  # the last equation makes the weights add up to 1
    return nnls(np.vstack([rows.T, [heavy] * len(rows)]), [0] * len(rows.T) + [heavy])[0] @ rows


def nash_mtl(rows):
    """The direction in the unit ball with the greatest product of the tasks' gains."""
    start = np.linalg.pinv(rows) @ np.ones(len(rows))
    direction = solved(
        lambda d: -np.log((rows @ d).clip(min=1e-30)).sum(),
        start / np.linalg.norm(start),
        type="ineq",
        fun=lambda d: 1 - d @ d,
    )
    return direction


def imtl_g(rows):
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    equations = np.vstack([(units[1:] - units[0]) @ rows.T, np.ones(len(rows))])
    return np.linalg.solve(equations, np.eye(len(rows))[-1]) @ rows


def aligned_mtl(rows):
    left, values, right = np.linalg.svd(rows, full_matrices=False)
    return values.min() * (left @ right).mean(0)


ORACLES = {
    "pcgrad": pcgrad,
    "cagrad": cagrad,
    "mgda": mgda,
    "nash-mtl": nash_mtl,
    "upgrad": lambda rows: np.mean([onto_the_dual_cone(x, rows) for x in rows], axis=0),
    "dualproj": lambda rows: onto_the_dual_cone(rows.mean(0), rows),
    "imtl-g": imtl_g,
    "aligned-mtl": aligned_mtl,
}


def update(name, rows):
    """Return the gradient that a shared vector gets from linear losses, and the weights."""
    net, rows = nn.Linear(rows.shape[1], 1, bias=False), torch.tensor(rows).float()
    losses = [(row * net.weight).sum() for row in rows]
    weighting = WEIGHTINGS[name](len(rows), **{"c": 0.4} if name == "cagrad" else {})
    torch.manual_seed(0)
    shared = SharedParameters(net, losses, torch.ones(len(rows)))
    total, weights = weighting(torch.stack(losses), shared, 0)
    total.backward()
    return net.weight.grad[0].double().numpy(), weights


@pytest.mark.parametrize("name", ORACLES)
@pytest.mark.parametrize(("n_tasks", "size"), [(2, 1.0), (3, 1.0), (3, 1e-4), (4, 100.0)])
def test_a_method_follows_its_paper_at_any_scale_and_without_a_void_task(name, n_tasks, size):
    rng = np.random.default_rng(n_tasks)
    rows = rng.normal(size=(n_tasks, 6)) * rng.uniform(0.5, 2, (n_tasks, 1))
    rows[1] -= 0.5 * rows[0]
    assert (rows @ rows.T).min() < 0
    expected = ORACLES[name](rows) * (1 if name == "nash-mtl" else size)
    gradient, weights = update(name, np.insert(size * rows, 1, 0, axis=0))
    within = 0.03 if name == "mgda" else 2e-3  # Frank-Wolfe converges slowly
    assert np.linalg.norm(gradient - expected) < within * np.linalg.norm(expected)
    assert weights[1] == 0


@pytest.mark.parametrize("name", ORACLES)
def test_no_task_one_task_equal_tasks_and_an_overflow(name):
    row = np.array([3.0, 4.0])
    assert not update(name, np.zeros((2, 2)))[0].any()
    for rows in ([row, 0 * row], [row, row]):
        gradient = update(name, np.array(rows))[0]
        assert gradient / np.linalg.norm(gradient) == pytest.approx(row / 5, abs=1e-5)
    assert not np.isfinite(update(name, np.array([row, [np.inf, 1]]))[0]).all()
