"""`unite search`, with real trials."""

import json
import os
import signal
import subprocess
import time

import pytest

from tests.support.commands import (
    BIN,
    assert_same_weights,
    history,
    offline_environment,
    refusal,
    unite,
)
from tests.support.searches import ASHA, write_search

RATES = {"BASE_LR": {"type": "log", "base": 10, "minval": -4, "maxval": -1}}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    path = write_search(
        folder, RATES | {"TRAIN.HOLDOUT": 0.15}, ASHA | {"divisor": 2, "mode": "aggressive"}
    )
    return path, folder / "out", unite("search", path, "--out", folder / "out").stdout


def test_trials_are_runs_that_end_where_asha_stops_them(whole, page):
    _, out, printed = whole
    found = json.loads((out / "search.json").read_text())
    assert {trial["state"] for trial in found["trials"]} == {"finished", "stopped"}
    for trial in found["trials"]:
        scored = [entry for entry in history(out / trial["run"]) if "overall" in entry]
        assert trial["steps"] == history(out / trial["run"])[-1]["step"]
        assert (trial["state"] == "finished") == (len(scored) == 4)
        assert trial["metrics"]["overall"] == max(entry["overall"] for entry in scored)
    assert f"It took {found['steps']} steps, where every trial in full would take 48" in printed
    assert "on 1 images" in unite("evaluate", out / "trial-001").stderr

    page.goto((out / "search.html").as_uri())
    assert page.inner_text("h1") == "<b>a search</b>"
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 2
    score = found["trials"][0]["metrics"]["mIoU"]
    assert f"scores mIoU {score:.4g} (too few differing images" in page.inner_text("body")
    assert page.inner_text("#trials .total td") == str(found["trials"][0]["trial"])


def test_the_best_recipe_is_the_best_trials(whole, tmp_path):
    out, held_out = whole[1], ("--set", "TRAIN.HOLDOUT=0.15")
    unite("train", out / "best.yaml", "--out", tmp_path / "run", *held_out)
    best = json.loads((out / "search.json").read_text())["trials"][0]
    assert_same_weights(tmp_path / "run", out / best["run"])


def test_a_search_killed_three_times_ends_as_one_left_alone(whole, tmp_path):
    path, alone, printed = whole
    out = tmp_path / "out"
    moments = {
        "trial-001/checkpoints.txt": signal.SIGKILL,
        "trial-002/metrics.json": signal.SIGTERM,
        "trial-003/metrics.json": signal.SIGKILL,
    }
    for name, number in moments.items():
        command = [BIN / "unite", "search", path, "--out", out]
        environment = offline_environment(tmp_path)
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
            while not (out / name).exists():
                assert process.poll() is None
                time.sleep(0.005)
            os.kill(process.pid, number)
            process.communicate()
        assert process.returncode == (1 if number == signal.SIGTERM else -number)
    first = (out / "trial-001/train.log").read_text()
    assert unite("search", path, "--out", out).stdout == printed.replace(str(alone), str(out))
    assert (out / "search.json").read_text() == (alone / "search.json").read_text()
    assert (out / "trial-001/train.log").read_text() == first


def test_trials_that_fail_are_recorded_and_the_others_go_on(tmp_path):
    rates = {"BASE_LR": {"type": "categorical", "vals": [-1, 1e38, 0.01, 0.001]}}
    path = write_search(tmp_path, rates, {"name": "grid", "max_length": {"epochs": 1}})
    found = json.loads(unite("search", path, "--out", tmp_path / "o", "--jobs", 2, "--json").stdout)
    by_number = sorted(found["trials"], key=lambda trial: trial["trial"])
    assert [trial["state"] for trial in by_number] == ["failed", "diverged", "finished", "finished"]
    assert "BASE_LR must be a number from 0" in by_number[0]["reason"]
    assert found["trials"][2:] == by_number[:2]
    assert "Leave out --tpe" in refusal("search", path, "--out", tmp_path / "o", "--tpe")
    assert "is not empty" in refusal("search", path, "--out", tmp_path)


def test_a_cause_that_fails_every_trial_is_not_held_against_them(tmp_path):
    spaces = RATES | {"MTL.WEIGHT_PER_TASK": "absent.pth"}
    path = write_search(tmp_path, spaces, {"name": "random", "max_trials": 1})
    assert "'absent.pth' is no path" in refusal("search", path, "--out", tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".search-lock"]
