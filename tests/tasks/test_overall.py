import math

import numpy as np
import pytest
import torch

from unite.building import build
from unite.building.resolve import resolve
from unite.inference.evaluate.scoring import differences
from unite.settings.layers import Layer
from unite.tasks.overall import overall

SCORES = {"mIoU": 60.0, "mean": 10.0, "depth_rmse": 1.0}


def settings(tasks, **more):
    return resolve([Layer({"DATASET_NAME": "rooms", "MTL.TASKS": tasks} | more, "")])


def tasks(**baselines):
    own = {f"TASKS.{name}.BASELINE": value for name, value in baselines.items()}
    return build.tasks(settings(["seg", "normal", "depth"], **own)).values()


def test_it_is_the_geometric_mean_of_the_gains_over_the_baselines():
    assert overall(tasks(), SCORES) == pytest.approx(100 * (1.2 * 2 * 0.5) ** (1 / 3))
    assert overall(tasks(seg=60, normal=10, depth=1), SCORES) == pytest.approx(100)
    assert overall(tasks(seg=30, normal=20, depth=2), SCORES) == pytest.approx(200)


def test_a_master_can_always_rank_it():
    assert overall(tasks(), SCORES | {"depth_rmse": math.nan}) == pytest.approx(100 * 2.4**0.5)
    assert 0 < overall(tasks(), SCORES | {"mIoU": 0}) < 2
    assert math.isfinite(overall(tasks(), SCORES | {"mean": 0}))


def test_for_a_plain_mean_the_interval_is_students_paired_one():
    from scipy.stats import ttest_rel

    evaluator, label = build.evaluator(settings(["normal"]), 1), torch.eye(3)[0].view(1, 3, 1, 1)
    angles = np.random.default_rng(0).normal([[30], [24]], 3, (2, 10))

    def block(degrees):
        turned = [math.cos(math.radians(degrees)), math.sin(math.radians(degrees)), 0]
        evaluator.reset()
        evaluator.update_predictions(
            {"normal": torch.tensor(turned).view(1, 3, 1, 1)}, {"normal": label}
        )
        return evaluator.state()[0]

    old, new = (list(map(block, own)) for own in angles)
    found = differences(evaluator, old, new)["mean"]
    expected = ttest_rel(angles[1], angles[0]).confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected), abs=1e-3)
    assert found["verdict"] == "better"
    assert differences(evaluator, new, old)["mean"]["verdict"] == "worse"
    assert differences(evaluator, old, old[::-1])["mean"]["verdict"] == "no clear difference"
