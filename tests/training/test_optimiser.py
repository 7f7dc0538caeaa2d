import math

import pytest
import torch
from torch import nn

from unite.building import build
from unite.building.resolve import resolve
from unite.settings.layers import Layer
from unite.settings.schema import SCHEDULES
from unite.training.optimiser import current_rates, make_optimiser, make_schedule
from unite.utils.errors import UserError

PEAKS = {
    "R18V1": {"trunk": 1e-3, "fusion": 0.1, "head": 0.05, "fc8_weight": 0.01, "fc8_bias": 0.02},
    "R18V3P": {"trunk": 1e-3, "fusion": 0.1, "classifier": 0.05},
}


def setup(backbone="R18V1", **settings):
    cfg = resolve([Layer({"MTL.BACKBONE_TYPE": backbone, **settings}, "test")])
    with torch.device("meta"):
        net = build.network(cfg)
    return cfg, net, make_optimiser(cfg, net)


def course(cfg, sgd, steps):
    schedule, seen = make_schedule(cfg, sgd, steps), []
    for _ in range(steps):
        seen.append((current_rates(sgd), sgd.param_groups[0]["momentum"]))
        sgd.step()
        schedule.step()
    return seen


def one_cycle(step):
    """Over 40 steps: from a 25th of the peak to the peak at 30%, then to a 250,000th."""
    start, end, done = (1 / 25, 1, step / 11) if step <= 11 else (1, 4e-6, (step - 11) / 28)
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2


SHARES = {
    "OneCycle": one_cycle,
    "Poly": lambda step: (1 - step / 40) ** 0.9,
    "Cosine": lambda step: math.cos(math.pi * step / 80) ** 2,
    "Step": lambda step: [1, 0.1, 0.01, 0.001][step // 10],
}


@pytest.mark.parametrize("backbone", PEAKS)
@pytest.mark.parametrize("name", SCHEDULES)
def test_each_groups_rate_along_the_schedule(backbone, name):
    cfg, _, sgd = setup(backbone, SCHEDULER=name)
    for step, (rates, _) in enumerate(course(cfg, sgd, 40)):
        expected = {f"lr_{k}": peak * SHARES[name](step) for k, peak in PEAKS[backbone].items()}
        assert rates == pytest.approx(expected)


def test_warm_up_is_linear_and_the_decay_follows_it():
    cfg, _, sgd = setup(SCHEDULER="Poly", POLY_POWER=1, N_WARMUP_UNITS=4, BASE_LR=1)
    rates = [rates["lr_trunk"] for rates, _ in course(cfg, sgd, 8)]
    assert rates == pytest.approx([0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25])


@pytest.mark.parametrize(("cycle", "extremes"), [(True, (0.75, 0.85)), (False, (0.8, 0.8))])
def test_momentum(cycle, extremes):
    cfg, _, sgd = setup(MOMENTUM=0.8, CYCLE_MOMENTUM=cycle)
    momenta = [momentum for _, momentum in course(cfg, sgd, 40)]
    assert (min(momenta), max(momenta)) == pytest.approx(extremes)


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_a_momentum_that_would_reach_1_and_give_nan_is_refused(name):
    with pytest.raises(UserError, match="set CYCLE_MOMENTUM to false"):
        setup(OPTIMIZER=name, MOMENTUM=0.95)
    assert setup(MOMENTUM=0.95)[2].param_groups[0]["momentum"] == 0.95


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_shortest_runs_have_sound_rates(name):
    for steps in range(1, 6):
        cfg, _, sgd = setup(SCHEDULER=name, N_WARMUP_UNITS=2, **{"MTL.TASKS": "seg"})
        assert all(0 < rates["lr_trunk"] <= 1e-3 for rates, _ in course(cfg, sgd, steps))


@pytest.mark.parametrize("decay_all", [True, False])
def test_groups_follow_ownership_and_the_switch_exempts_norms_and_biases(decay_all):
    _, net, sgd = setup(DECAY_NORMS_AND_BIASES=decay_all)
    group_of = {p: group for group in sgd.param_groups for p in group["params"]}
    assert sum(len(g["params"]) for g in sgd.param_groups) == len(list(net.parameters()))
    branch = net.branch("normal")
    for module, name in (
        (branch.trunk, "trunk"),
        (net.fusions, "fusion"),
        (net.shortcuts, "fusion"),
        (branch.head.fc6, "head"),
        (nn.ParameterList([branch.head.fc8.bias]), "fc8_bias"),
    ):
        assert {group_of[p]["name"] for p in module.parameters()} == {name}
    for name, parameter in net.named_parameters():
        decays = decay_all or parameter.ndim > 1 or name.endswith(".v")
        assert group_of[parameter]["weight_decay"] == (2.5e-4 if decays else 0), name


def test_adamws_first_step_moves_each_weight_by_its_groups_rate():
    cfg = resolve(
        [Layer({"MTL": {"BACKBONE_TYPE": "R18V3", "TASKS": "seg"}, "OPTIMIZER": "AdamW"}, "test")]
    )
    net = build.network(cfg)
    adamw = make_optimiser(cfg, net)
    make_schedule(cfg, adamw, 40)
    assert adamw.param_groups[0]["betas"] == pytest.approx((0.95, 0.999))
    bias = net.branch("seg").head.output.bias
    bias.grad = torch.arange(1.0, 41)
    adamw.step()
    assert bias.tolist() == pytest.approx([-0.05 / 25] * 40, rel=1e-4)
