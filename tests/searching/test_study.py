"""Drawing and stopping trials, with made-up scores in place of training."""

import json
import math
import random
import subprocess
import sys
from itertools import product

import pytest

from tests.support.commands import ROOT, TINY_SETTINGS
from tests.support.searches import ASHA, write_search
from tests.support.stub_searcher import Searcher
from unite import UserError
from unite.building.experiment import Overrides, load_experiment
from unite.searching.outcome import conclude
from unite.searching.search_file import SearchFile
from unite.searching.searcher import read_searcher
from unite.searching.study import Study
from unite.settings.layers import flatten

RATE = {"type": "log", "base": 10, "minval": -4, "maxval": -1}
SPACES = {"BASE_LR": RATE, "MOMENTUM": {"type": "double", "minval": 0.1, "maxval": 0.9}}


def opened(folder, spaces, searcher, tpe=False, **settings):
    search = SearchFile(write_search(folder, spaces, searcher), ROOT, settings)
    return search, Study(folder / "optuna.log", search, tpe)


def play(study, score, epochs):
    """Yields each trial once it has ended."""
    while any(study.n_to_come()):
        trial, curve = study.draw(), []
        for epoch in range(1, epochs + 1):
            curve.append({"step": 3 * epoch, "epoch": epoch, "overall": score(trial, epoch)})
            reason = study.judge(trial["trial"], curve)
            assert study.judge(trial["trial"], curve) == reason  # as after a resume
            if reason:
                break
        yield study.end(trial["trial"], length=3 * epochs)


def test_a_grid_has_the_points_that_determineds_manual_gives(tmp_path):
    spaces = {
        "TRAIN": {"VIEWS": {"type": "int", "minval": 0, "maxval": 5, "count": 3}},
        "LOSS.STRIDE": {"type": "int", "minval": 1, "maxval": 2, "count": 100},
        "BASE_LR": {"type": "log", "base": 10, "minval": -5, "maxval": -3, "count": 3},
        "MOMENTUM": {"type": "double", "minval": 0.1, "maxval": 0.5, "count": 1},
        "MODEL.INIT_WEIGHTS": {"type": "categorical", "vals": [[1, 0], [0.5, 0.5]]},
        "WEIGHT_DECAY": {"type": "const", "val": 0.125},
    }
    search, study = opened(tmp_path, spaces, {"name": "grid"})
    drawn = [trial["settings"] for trial in play(study, lambda *_: 1.0, 1)]
    points = [1e-5, 1e-4, 1e-3], [1, 2], [[1, 0], [0.5, 0.5]], [0.3], [0, 3, 5]
    assert [tuple(own.values()) for own in drawn] == list(product(*points))
    (tmp_path / "last.yaml").write_text(search.recipe(drawn[-1], as_trial=True))
    values = flatten(load_experiment(tmp_path / "last.yaml", tmp_path, Overrides()).cfg)
    fixed = {"WEIGHT_DECAY": 0.125, "TRAIN.HOLDOUT": 0, "DATASET_NAME": "rooms"}
    assert values.items() >= (TINY_SETTINGS | drawn[-1] | fixed).items()


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, [(43, (1, 4, 16, 64)), (14, (4, 16, 64)), (5, (16, 64))]),
        ({"mode": "aggressive"}, [(64, (1, 4, 16, 64))]),
        ({"max_trials": 8, "mode": "conservative"}, [(6, (16, 64)), (2, (64,))]),
        ({"bracket_rungs": [3], "divisor": 2.5}, [(64, (10, 25, 64))]),
        ({"name": "async_halving", "num_rungs": 5}, [(64, (1, 1, 4, 16, 64))]),
    ],
)
def test_the_brackets_are_the_masters(own, expected):
    brackets = read_searcher(ASHA | {"max_trials": 64, "max_time": 64} | own, 0, "").brackets
    counts = [bracket.n_trials for bracket in brackets]
    assert sum(counts) == own.get("max_trials", 64)
    assert [bracket.rungs for bracket in brackets] == [rungs for _, rungs in expected]
    assert counts[1:] == [count for count, _ in expected[1:]]


@pytest.mark.parametrize(("divisor", "smaller"), [(1.5, False), (3, False), (4, True), (9, False)])
def test_it_stops_the_trials_that_a_master_would(tmp_path, divisor, smaller):
    metric, rng, top = "mean" if smaller else "overall", random.Random(divisor), 16
    section = ASHA | {"max_trials": 30, "max_time": top, "divisor": divisor}
    section |= {"name": "async_halving", "num_rungs": 3} if divisor != 3 else {"bracket_rungs": [3]}
    section |= {"metric": metric, "smaller_is_better": smaller}
    config = {"searcher": section, "hyperparameters": {}, "reproducibility": {"experiment_seed": 0}}
    master, lengths = Searcher(config, rng, lambda *_: None), set()
    for number in range(1, 31):
        study = opened(tmp_path, SPACES, section)[1] if number % 10 == 1 else study  # noqa: F821
        study.draw()
        for epoch in range(1, top + 1):
            if rng.random() < 0.05 / epoch:
                master.failed(number)
                study.end(number, "diverged", reason="")
                break
            entry = {"step": epoch, "epoch": epoch, "epochs": epoch, metric: rng.randrange(20)}
            stop = master.stops(number, entry)
            assert bool(study.judge(number, [entry])) == stop
            if stop:
                lengths.add(epoch)
                state = study.end(number, length=top)["state"]
                assert state == ("finished" if epoch == top else "stopped")
                break
    assert lengths == {length for length, _ in master.rungs}


def test_draws_fill_their_ranges_and_tpe_closes_in_on_what_matters(tmp_path):
    def score(trial, _):
        return -abs(math.log10(trial["settings"]["BASE_LR"]) + 2)

    spaces, means = SPACES | {"LOSS": {"STRIDE": {"type": "int", "minval": 1, "maxval": 3}}}, {}
    for tpe in (True, False):
        (out := tmp_path / str(tpe)).mkdir()
        search, study = opened(out, spaces, {"name": "random", "max_trials": 40}, tpe)
        trials = list(play(study, score, 1))
        means[tpe] = sum(trial["best"]["overall"] for trial in trials[20:]) / 20
    assert means[True] > 0.7 * means[False]
    powers = sorted(math.log10(trial["settings"]["BASE_LR"]) for trial in trials)
    assert (powers[0], powers[20], powers[-1]) == pytest.approx((-4, -2.5, -1), abs=0.4)
    assert {trial["settings"]["LOSS.STRIDE"] for trial in trials} == {1, 2, 3}

    found = conclude(search, trials, out)
    assert found == json.loads((out / "search.json").read_text())
    assert found["importance"]["BASE_LR"] > 0.6
    best = load_experiment(out / "best.yaml", out, Overrides())
    assert math.log10(best.cfg.BASE_LR) == min(powers, key=lambda power: abs(power + 2))
    assert (best.cfg.TRAIN.HOLDOUT, best.config["searcher"]["name"]) == (0, "single")


def test_it_scores_the_validation_split_unless_that_is_a_benchmarks_test_set(tmp_path, shared):
    path = write_search(tmp_path, SPACES, ASHA)
    assert SearchFile(path, ROOT, {}).scored_on == "the validation split"
    nyud = {"DATASET_NAME": "nyud", "DATASET_DIR": str(shared / "data/nyuv2")}
    assert SearchFile(path, ROOT, nyud).scored_on == "a 15% hold-out"
    assert SearchFile(path, ROOT, nyud | {"TRAIN.HOLDOUT": 0.0}).scored_on == "the validation split"
    assert list(SearchFile(path, ROOT, {"BASE_LR": 0.1}).spaces) == ["MOMENTUM"]


def test_only_the_number_of_trials_may_change(tmp_path):
    section = {"name": "random", "max_trials": 2}
    first = list(play(opened(tmp_path, SPACES, section)[1], lambda *_: 1.0, 1))
    study = opened(tmp_path, SPACES, section | {"max_trials": 3})[1]
    assert (study.trials(), study.n_to_come()) == (first, [1])
    with pytest.raises(UserError, match="the range of BASE_LR was"):
        opened(tmp_path, SPACES | {"BASE_LR": RATE | {"minval": -3}}, section)
    with pytest.raises(UserError, match=r"ROOMS\.N_TRAIN was 6 and is now 9"):
        opened(tmp_path, SPACES, section, **{"ROOMS.N_TRAIN": 9})


@pytest.mark.parametrize(
    ("spaces", "searcher", "message"),
    [
        (SPACES, {"name": "single"}, "Give it to unite train"),
        (SPACES, {"name": "random"}, "max_trials is missing"),
        (SPACES, {"name": "grid"}, "give a log just base, count"),
        (SPACES, ASHA | {"time_metric": "records"}, "Choose from: epochs, batches"),
        (SPACES, ASHA | {"source_trial_id": 3}, "needs a master"),
        ({"TASKS.depth.LOSS_FACTOR": RATE}, ASHA, "depth is not among the tasks"),
        ({}, ASHA, "ranges over nothing"),
        ({"BASE_LR": RATE | {"type": "logg"}}, ASHA, "Did you mean log"),
        ({"BASE_LR": RATE | {"minval": 0}}, ASHA, "above its maxval"),
        ({"BASE_LR": RATE | {"maxval": 1000}}, ASHA, "powers of its base"),
        ({"BASE_RL": RATE}, ASHA, "Did you mean BASE_LR"),
        (SPACES | {"DATASET_NAME": "nyud"}, ASHA, "DATASET_DIR is not set"),
    ],
)
def test_a_mistake_is_told_before_any_trial(tmp_path, spaces, searcher, message):
    with pytest.raises(UserError, match=message):
        opened(tmp_path, spaces, searcher)


def test_a_search_file_is_refused_here_just_if_a_master_refuses_it(tmp_path, shared):
    halving = ASHA | {"name": "async_halving"}
    searchers = [ASHA, halving, halving | {"num_rungs": 2, "stop_once": True}]
    searchers += [halving | {"num_rungs": 2, "mode": "standard"}, ASHA | {"num_rungs": 2}]
    searchers += [ASHA | {"divisor": divisor} for divisor in (1, 1.2)]
    searchers += [ASHA | {"max_time": time} for time in (3, 5, None)]
    searchers += [ASHA | {"time_metric": "batches"}, ASHA | {"max_length": {"records": 4}}]
    searchers += [{"name": "random", "max_trials": 2, "divisor": 2}, {"name": "sync_halving"}]
    searchers += [{"name": "grid", "max_trials": 2}, {"name": "grid", "max_concurrent_trials": 0}]
    ranges = [RATE | {"count": 2}, RATE | {"count": 0}, RATE | {"minval": -1}]
    ranges += [{"type": kind, "minval": 1, "maxval": 1} for kind in ("int", "double")]
    cases = [(searcher, ranges[0]) for searcher in searchers] + [(ASHA, r) for r in ranges]
    accepted_here = {}
    for number, (searcher, space) in enumerate(cases):
        (tmp_path / str(number)).mkdir()
        path = write_search(tmp_path / str(number), {"BASE_LR": space}, searcher)
        try:
            SearchFile(path, ROOT, {}).check_as_a_master_would()
            accepted_here[str(path)] = True
        except UserError:
            accepted_here[str(path)] = False
    checker = [shared / "tools/check_expconf.py", shared / "data/determined-schemas"]
    said = subprocess.run(
        [sys.executable, *checker, *accepted_here], capture_output=True, text=True
    )
    assert accepted_here == {path: f"ok  {path}" in said.stdout for path in accepted_here}
    assert sum(accepted_here.values()) == 5
