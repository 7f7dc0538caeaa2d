import json

import numpy as np
import pytest
from scipy.stats import ttest_rel

from tests.support.commands import CONST, TINY_SETTINGS, metrics, refusal, sets, unite
from tests.support.studies import in_this_process
from unite.storage.run_folder import RunFolder

MODELS = ["seg", "normal", "shared", "cross-stitch", "nddr", "unite-own", "unite-other"]
HEADS = ["mIoU", "mean"]
OWN = {"MODEL.FROZEN_STAGES": 3, "MTL.WEIGHT_PER_TASK": "[random, random]"}
OPTIONS = ["--epochs", 1, *sets(TINY_SETTINGS | OWN)]


def test_it_trains_every_model_tabulates_them_and_goes_on_where_it_stopped(tmp_path, monkeypatch):
    command = ["compare", CONST, "--out", tmp_path, "--seeds", 2, *OPTIONS]
    with monkeypatch.context() as patch:
        started = in_this_process(patch)
        summary = json.loads(unite(*command, "--json").stdout)
    rows = {name: model["metrics"] for name, model in summary["models"].items()}
    assert (list(rows), summary["seeds"], len(started)) == (MODELS, [0, 1], 14)
    assert summary == json.loads((tmp_path / "comparison.json").read_bytes())

    def scores(model, metric):
        return np.array([metrics(tmp_path / f"{model}-{seed}")[metric] for seed in (0, 1)])

    for model in MODELS[2:]:
        seg = scores(model, "mIoU") / scores("seg", "mIoU").mean() - 1
        normal = 1 - scores(model, "mean") / scores("normal", "mean").mean()
        for key, values in (("delta_m", 50 * (seg + normal)), ("mean", scores(model, "mean"))):
            assert rows[model][key]["mean"] == pytest.approx(values.mean())
            assert 0 < rows[model][key]["sd"] == pytest.approx(values.std(ddof=1))
        theirs = ttest_rel(scores(model, "mean"), scores("normal", "mean")).confidence_interval()
        paired = summary["models"][model]["paired"]
        assert (paired["mean"]["low"], paired["mean"]["high"]) == pytest.approx(tuple(theirs))
        seg, normal = (scores(model, m) / scores(t, m) for t, m in zip(MODELS, HEADS, strict=False))
        assert paired["delta_m"]["values"] == pytest.approx(50 * (seg - normal))
    config = RunFolder(tmp_path / "unite-other-1").read_config()
    assert not config["MODEL"]["SHORTCUT"]
    assert (config["MODEL"]["CONTEXT_FROM"], config["RUN"]["seed"]) == ("other", 1)

    (tmp_path / "nddr-1").rename(tmp_path / "aside")
    result = unite(*command)
    assert result.stderr.count("Starting") == 1
    notice = "starts from random weights"
    assert notice in (tmp_path / "nddr-1/train.log").read_text()
    assert notice not in result.stderr
    shown = result.stdout.replace("−", "-")
    assert "{mean:+.2f} ± {sd:.2f}".format(**rows["nddr"]["delta_m"]) in shown.replace("**", "")
    assert "[{low:+.2f}, {high:+.2f}]".format(**paired["delta_m"]) in shown


@pytest.mark.slow
def test_with_pretraining_every_model_goes_on_from_its_seeds_first_runs(tmp_path, monkeypatch):
    started = in_this_process(monkeypatch)
    command = ["compare", CONST, "--out", tmp_path, "--seeds", 1, "--pretrain", 2]
    assert "SHARED_STAGES to 0" in refusal(*command, *OPTIONS, "--set", "MODEL.SHARED_STAGES=4")
    for _ in range(2):
        unite(*command, *OPTIONS)
    assert sorted(started) == sorted(
        [f"{m}-0-first" for m in MODELS[:3]] + [f"{m}-0" for m in MODELS]
    )
    for model, starts in zip(MODELS, (["seg"], ["normal"], ["shared"] * 2), strict=False):
        assert RunFolder(tmp_path / f"{model}-0-first").read_config()["RUN"]["length"] == "2 epochs"
        entries = RunFolder(tmp_path / f"{model}-0").read_config()["MTL"]["WEIGHT_PER_TASK"]
        assert entries == [str(tmp_path / f"{start}-0-first") for start in starts]
    log = (tmp_path / "unite-own-0/train.log").read_text()
    assert f"{tmp_path / 'seg-0-first'} is at step" in log
    assert f"{tmp_path / 'normal-0-first'} is at step" in log


def test_one_task_is_no_comparison(tmp_path):
    alone = ["--set", "MTL.TASKS=[seg]"]
    assert "two tasks or more" in refusal("compare", CONST, "--out", tmp_path, *alone)
