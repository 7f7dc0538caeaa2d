"""Whatever file of a run is damaged, a command gives the right result or a clear error."""

import errno
import json
import random
import re
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import unite
from tests.support.commands import (
    CONST,
    TINY,
    TINY_SETTINGS,
    assert_same_weights,
    history,
    refusal,
    weights,
)
from tests.support.commands import unite as command
from tests.support.datasets import frame, save
from unite.reports import assemble
from unite.storage.checkpoint import read_checkpoint
from unite.storage.run_folder import RunFolder
from unite.training.feature_cache import FeatureCache

# A step stands for its checkpoint. The files that should matter to no command are damaged at once.
FILES = [["config.yaml"], ["history.jsonl"], ["2/state_dict.pth"], ["2/metadata.json"]]
FILES += [[f"3/{name}"] for name in ("state_dict.pth", "trial_state.pkl", "metadata.json")]
IDLE = [".lock", ".saved", "checkpoints.txt", "details.json", "metrics.json", "samples.png"]
IDLE += ["train.log", "tensorboard/*", "2/trial_state.pkl", "3/load_data.json", "3/code/api.py"]
WAYS = ("cut", "emptied", "zeroed", "missing")


def damage(path, way, seed):
    content, rng = path.read_bytes(), random.Random(seed)
    start = rng.randrange(len(content) // 8, len(content) * 3 // 4 + 1)
    if way == "missing":
        path.unlink()
    elif way == "zeroed":
        length = len(content) // 8
        path.write_bytes(content[:start] + bytes(length) + content[start + length :])
    else:
        path.write_bytes(content[:start] if way == "cut" else b"")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Three steps, each validated and saved."""
    folder = tmp_path_factory.mktemp("damage")
    own = TINY_SETTINGS | {"ROOMS.N_TRAIN": 2, "ROOMS.N_VAL": 1, "MODEL.FUSION": "shared"}
    unite.train(CONST, folder / "run", settings=own, epochs=3, batch_size=2)
    save(folder / "photo.png", frame(0)["image"])
    return folder


def outcomes(run, photo, out):
    """By command. Of a report and an export, only what they read is at stake."""

    def predicted():
        unite.predict(run, photo, out, overwrite=True)
        return np.load(out / "normal/photo.npy").tolist()

    def exported():
        unite.export(run, out / "m.pth", best=True)
        return [t.sum().item() for t in read_checkpoint(out / "m.pth").weights.values()]

    def reported():
        unite.report(run, out / "r.html")
        return (out / "r.html").read_text()

    def resumed():
        unite.train(CONST, run, resume=True)
        return history(run), [t.sum().item() for t in weights(run).values()]

    return {
        "evaluate": lambda: json.dumps(unite.evaluate(run)),
        "evaluate --best": lambda: json.dumps(unite.evaluate(run, best=True)),
        "predict": predicted,
        "export --best": exported,
        "report": reported,
        "train --resume": resumed,
    }


@pytest.mark.parametrize("names", [*FILES, IDLE], ids=lambda names: names[-1])
@pytest.mark.slow("3/code/api.py", "2/")
def test_each_file_in_each_way_under_each_command(whole, tmp_path, monkeypatch, names):
    monkeypatch.setattr(assemble, "render_page", lambda runs, *_: str(runs[0].record["history"]))
    monkeypatch.setattr(assemble, "_examples", lambda *_: None)
    without_code = shutil.ignore_patterns(*["code"] * (names != IDLE))

    def copy(label):
        run = shutil.copytree(whole / "run", tmp_path / label / "run", ignore=without_code)
        return run, outcomes(run, whole / "photo.png", tmp_path / label / "out")

    if not (known := whole / "right.json").exists():
        known.write_text(json.dumps({key: work() for key, work in copy("right")[1].items()}))
    right = json.loads(known.read_text())
    for way in WAYS:
        run, commands = copy(way)
        saved = RunFolder(run).complete_checkpoints()
        for name in names:
            step, _, inner = name.partition("/")
            path = saved[int(step)] / inner if step.isdigit() else next(run.glob(name))
            damage(path, way, f"{name} {way}")
        for key, work in commands.items():
            try:
                result, message = json.loads(json.dumps(work())), ""
            except unite.UserError as error:
                message = str(error)
            if not message:
                assert result == right[key], (way, key)
                continue
            assert str(path) in message, (way, key)
            assert path.name in ("state_dict.pth", "config.yaml"), (way, key)
            if path.name == "state_dict.pth":
                assert "resume" not in key
                assert f"{saved[1]} (step 1)" in message


def test_zeros_in_one_tensor_are_found_and_a_resume_goes_back_and_says_so(whole, tmp_path):
    run = shutil.copytree(whole / "run", tmp_path / "run")
    path = RunFolder(run).complete_checkpoints()[3] / "state_dict.pth"
    tensor = weights(whole / "run")["branches.seg.head.output.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(tensor, bytes(len(tensor))))
    assert not torch.load(path)["models_state_dict"][0]["branches.seg.head.output.weight"].any()
    for given in (run, path.parent, path):
        assert f"{path} is damaged" in refusal("evaluate", given)
    starting = ["--set", f"MTL.WEIGHT_PER_TASK={path}", *TINY]
    assert "is damaged" in refusal("train", CONST, "--out", tmp_path / "other", *starting)
    assert "goes back to step 2" in command("train", CONST, "--out", run, "--resume").stderr
    assert_same_weights(run, whole / "run")
    assert (run / f"checkpoints/damaged-{path.parent.name}/state_dict.pth").is_file()


def test_with_no_whole_checkpoint_a_resume_changes_nothing(whole, tmp_path):
    run = shutil.copytree(whole / "run", tmp_path / "run")
    for path in run.glob("checkpoints/*/trial_state.pkl"):
        path.unlink()
    assert "no whole checkpoint is left" in refusal("train", CONST, "--out", run, "--resume")
    assert_same_weights(run, whole / "run")


@pytest.mark.parametrize("way", WAYS)
def test_a_damaged_cache_entry_is_made_again(whole, tmp_path, way):
    net = unite.load(whole / "run")._trained.predictor.net
    net.frozen_stages, net.kept_stages = 2, [1]
    cache, image = (
        FeatureCache(net, tmp_path, torch.device("cpu")),
        torch.randint(256, (1, 3, 65, 65)),
    )
    expected, (path,) = cache(image), tmp_path.glob("*/??/*")
    content = path.read_bytes()
    damage(path, way, 0)
    torch.testing.assert_close(cache(image), expected, rtol=0, atol=0)
    assert path.read_bytes() == content


def test_a_failed_first_write_gives_advice_that_works(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    train = ["train", CONST, "--out", tmp_path / "run", "--batches", 1, *TINY]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_text", lambda *_, **__: full())
        message = command(*train, status=1).stderr
    assert re.search("Make room, and try again.$", message)
    command(*train)

    copy, copied = shutil.copyfile, []
    with monkeypatch.context() as patch:
        patch.setattr(
            shutil, "copyfile", lambda a, b: full() if copied[20:] else copied.append(copy(a, b))
        )
        assert "No space left" in refusal("init", tmp_path / "trial")
    command("init", tmp_path / "trial")


@pytest.mark.skipif(torch.__version__ < "2.9", reason="exporting needs torch 2.9")
@pytest.mark.parametrize("suffix", [".onnx", ".pt2", ".pth"])
def test_an_export_to_a_full_disk_is_an_error(whole, tmp_path, suffix):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fixed = ["--size", 33, 33] * (suffix != ".pth")
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        result = command(
            "export", whole / "run", "--out", tmp_path / f"m{suffix}", *fixed, status=1
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "make room" in result.stderr
    assert list(tmp_path.iterdir()) == []
