"""The feature cache's limit, its command, and the time left while it fills."""

import json
import os
import time

import pytest

import unite
from tests.support.commands import CONST, TINY_SETTINGS, assert_same_weights
from tests.support.commands import unite as command
from unite.training.feature_cache import FeatureCache
from unite.utils.progress import Progress

CACHED = TINY_SETTINGS | {"MODEL.FROZEN_STAGES": 3, "TRAIN.VIEWS": 1, "CACHE.ENABLED": True}


def train(out, cache, epochs=2, seed=0, **more):
    own = CACHED | {"CACHE.DIR": cache} | more
    return unite.train(CONST, out, settings=own, epochs=epochs, batch_size=2, seed=seed).path


def test_the_limit_holds_changes_no_result_and_takes_the_oldest_views(tmp_path, caplog):
    whole = train(tmp_path / "whole", tmp_path / "large")
    limit = unite.cache(tmp_path / "large")["bytes"] * 0.6
    cache, own = tmp_path / "small", {"CACHE.LIMIT_GB": limit / 1e9}
    assert_same_weights(train(tmp_path / "limited", cache, **own), whole)
    assert "of the views are computed again" in caplog.text
    assert 0.7 * limit < unite.cache(cache)["bytes"] <= limit

    (first,) = unite.cache(cache)["models"]
    for path in cache.rglob("*"):
        os.utime(path, (0, 0))
    train(tmp_path / "other weights", cache, seed=1, **own)
    found = unite.cache(cache)
    assert found["bytes"] <= limit
    assert found["models"][first]["bytes"] < 0.2 * limit < found["bytes"] / 2


def test_the_command_shows_it_and_clears_nothing_else(tmp_path):
    train(tmp_path / "run", cache := tmp_path / "cache", epochs=1)
    size = sum(path.stat().st_size for path in cache.glob("*/??/*"))
    mine = [cache / "notes.txt", cache / "my-model-1/ab" / f"{'0' * 30}.safetensors"]
    mine[1].parent.mkdir(parents=True)
    for path in mine:
        path.write_text("mine")
    assert "11 views" in command("cache", cache).stdout
    assert json.loads(command("cache", cache, "--json").stdout)["bytes"] == size
    assert "Removed" in command("cache", cache, "--clear").stdout
    assert {path for path in cache.rglob("*") if path.is_file()} == set(mine)
    assert "holds 0.0 MB" in command("cache", tmp_path / "absent").stdout


@pytest.mark.parametrize("filled", [False, True])
@pytest.mark.slow("False")
def test_the_time_left_is_right_while_it_fills(tmp_path, monkeypatch, filled):
    """On a clock by which a view takes 10 s to compute, and a step 1 s."""
    own, clock, estimates = {"ROOMS.N_TRAIN": 12, "TRAIN.VIEWS": 2}, [0.0], []
    if filled:
        train(tmp_path / "earlier", tmp_path / "cache", **own)
    compute, advance = FeatureCache._compute, Progress.advance

    def slowly(self, image):
        clock[0] += 10 * image[0].numel() / 33**2
        return compute(self, image)

    def noting(self, count=1):
        clock[0] += self._label == "training"
        advance(self, count)
        if self._label == "training":
            estimates.append(clock[0] + self.seconds_left())

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(FeatureCache, "_compute", slowly)
    monkeypatch.setattr(Progress, "advance", noting)
    train(tmp_path / "run", tmp_path / "cache", epochs=8, **own)
    assert clock[0] > (40 if filled else 300)
    assert estimates == pytest.approx([clock[0]] * 48, rel=0.05)
