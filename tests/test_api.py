"""The public functions, as a program uses them."""

import importlib
import inspect
import logging
import os
import random
import re
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import unite
from tests.support.commands import FORKED_PYTHON, ROOT, TINY_SETTINGS, metrics, offline_environment
from tests.support.datasets import frame, save
from unite.cli.main import main

TINY = {"settings": TINY_SETTINGS, "batch_size": 2, "batches": 2}


def python(script, folder, *arguments, program=(sys.executable,)):
    (folder / "script.py").write_text(script)
    command = [*program, "script.py", *map(str, arguments)]
    result = subprocess.run(
        command, cwd=folder, env=offline_environment(folder), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def global_state():
    loggers = [logging.getLogger(name) for name in (None, "unite", "determined")]
    return {
        "random": (random.getstate(), np.random.get_state()[1].tolist()),
        "torch": (torch.get_rng_state().tolist(), torch.get_num_threads(), torch.is_grad_enabled()),
        "cuda": (torch.backends.cudnn.benchmark, torch.cuda.is_available, torch.cuda.device_count),
        "process": (dict(os.environ), os.getcwd(), list(sys.path), sys.stdout, sys.stderr),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "logging": [(own.level, list(own.handlers)) for own in loggers],
        "warnings": list(warnings.filters),
        "threads": {own for own in threading.enumerate() if "tqdm" not in type(own).__module__},
    }


def test_an_installed_recipe_trains_twice_alike_and_leaves_the_process_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    importlib.import_module("setuptools")  # as a library does later, which adds to sys.path once
    before = global_state()
    first = unite.train("const.yaml", out="first", **TINY)
    unite.evaluate(first)
    unite.report(first, "report.html")
    unite.predict(first, first.path / "samples.png", "predictions")
    with pytest.raises(unite.UserError, match="holds an earlier run"):
        unite.train("const.yaml", out="first", **TINY)
    assert global_state() == before
    with ThreadPoolExecutor(1) as pool:  # as in some notebooks and servers
        second = pool.submit(unite.train, "const.yaml", "second", **TINY).result()
    assert first.metrics == second.metrics == metrics(tmp_path / "first")
    assert (tmp_path / "second/train.log").read_text().count("validation:") == 1


def test_a_path_a_picture_and_an_array_give_what_the_command_writes(tiny_run, tmp_path):
    model, pixels = unite.load(tiny_run, best=True, device="cpu"), frame(0, (50, 70))["image"]
    turned = Image.Exif()
    turned[0x112] = 6
    path = save(tmp_path / "photo.png", np.rot90(pixels), exif=turned)
    unite.predict(tiny_run, path, tmp_path / "out", best=True)
    bgr = pixels[..., ::-1].copy()
    for form in (path, str(path), Image.open(path), pixels, pixels / 255, bgr[..., ::-1]):
        result = model.predict(form)
        assert (result["seg"] == np.asarray(Image.open(tmp_path / "out/seg/photo.png"))).all()
        assert (result["normal"] == np.load(tmp_path / "out/normal/photo.npy")).all()
    assert (result["normal"].shape, model.class_names[-1]) == ((50, 70, 3), "column")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: unite.load(run / "absent"), "absent is not a folder"),
        (lambda run: unite.load(run, device="gpu"), "device 'gpu' cannot be used"),
        (lambda run: unite.load(run).predict("absent.jpg"), "absent.jpg does not exist"),
        (lambda run: unite.load(run).predict(np.zeros((3, 40, 50), "B")), "H×W×3"),
        (lambda run: unite.load(run).predict(None), "H×W×3"),
        (lambda run: unite.evaluate(run, batch_size=0), "batch_size must be"),
        (lambda run: unite.evaluate(run, settings={"TEST": {"LIMT": 1}}), "mean TEST.LIMIT"),
        (lambda run: unite.evaluate(run, settings=["TEST.LIMIT=1"]), "must be a dict"),
        (lambda run: unite.export(run, "model.txt"), "must end in .onnx"),
        (lambda run: unite.check("absent.yaml"), "absent.yaml is not a file"),
    ],
)
def test_mistakes_raise_the_one_error(tiny_run, call, message):
    with pytest.raises(unite.UserError, match=re.escape(message)):
        call(tiny_run)


def test_each_command_has_its_functions_arguments_and_the_manual_has_both():
    page = (ROOT / "docs/python.md").read_text()
    for name, command in main.commands.items():
        own = inspect.signature(getattr(unite, name)).parameters
        # A command takes no arrays, and returns no rows.
        in_python = {"class_names", "image", "depth", "objects"} if name == "measure" else set()
        assert {p.name for p in command.params} - {"as_json", "code"} == set(own) - in_python
        assert re.search(rf"`{name}\((.*?)\)`", page)[1].replace("*, ", "").split(", ") == list(own)


def test_loading_and_predicting_are_light(tiny_run, tmp_path):
    script = """
import sys
import unite
assert "torch" not in sys.modules
import torch, torchvision, numpy
for name in ("determined", "matplotlib", "fcntl", "resource", "pwd", "grp", "termios"):
    sys.modules[name] = None  # as if absent
print(list(unite.load(sys.argv[1]).predict(numpy.zeros((40, 50, 3), "B"))))
unite.predict(sys.argv[1], sys.argv[1] + "/samples.png", "out")
"""
    assert python(script, tmp_path, tiny_run) == "['seg', 'normal']\n"


def test_a_script_with_no_main_guard_trains_on_two_slots(tmp_path):
    script = (
        f"import unite\nprint(unite.train('const.yaml', 'run', slots=2, **{TINY}).metrics['mIoU'])"
    )
    assert float(python(script, tmp_path)) == metrics(tmp_path / "run")["mIoU"]


def test_a_trial_folders_released_imports_give_the_packages_own_objects(tmp_path):
    script = """
import modules, model_def, unite.modules, unite.model_def, pathlib
assert modules.UNITENet is unite.modules.UNITENet
print(pathlib.Path(unite.modules.__file__).parents[1])
"""
    assert python(script, unite.init(tmp_path), program=FORKED_PYTHON).strip() == str(tmp_path)
