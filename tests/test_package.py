"""The built wheel, away from the checkout, and the guides that start from `unite init`."""

import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import numpy as np
import pytest

from tests.support.commands import BIN, ROOT, metrics, offline_environment, refusal, unite
from tests.support.datasets import add_line, film, frame, save, write_folder


def shell(script, folder, bin_folder=BIN):
    environment = offline_environment(folder)
    environment["PATH"] = f"{bin_folder}:{environment['PATH']}"
    result = subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


@pytest.fixture
def trial(tmp_path):
    unite("init", tmp_path / "my trial")
    write_folder(tmp_path / "my trial" / "mydata")
    return tmp_path / "my trial"


def test_the_wheel_adds_one_name_and_holds_the_whole_trial(tmp_path):
    ignored = shutil.ignore_patterns(".*_cache", ".venv*", ".git", "runs", "build", "*.egg-info")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index"]
    subprocess.run(
        [*pip, "wheel", *offline, "--no-build-isolation", source], cwd=tmp_path, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"unite"}

    # The dependencies are borrowed. A path in a .pth file does not bring the editable install.
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    subprocess.run([*pip, "--python", python, "install", *offline, wheel], check=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)
    script = """unite init trial; cd trial
        python -m determined.cli experiment create --local --test const.yaml . \\
            --config hyperparameters.MTL.BACKBONE_TYPE=Mini
        unite report ../data/determined/*-* --out report.html"""
    assert "The test experiment passed" in shell(script, tmp_path, python.parent)

    project = tmp_path / "project"
    write_folder(project / "mydata")
    save(project / "photo.jpg", frame(0)["image"])
    for name in ("utils.py", "data/__init__.py", "modules/__init__.py", "tasks.py", "settings.py"):
        add_line(project / name, "raise SystemExit('the name of a file of the user collided')")
    small = {"MTL.BACKBONE_TYPE": "Mini", "MTL.WEIGHT_PER_TASK": "random", "CACHE.DIR": "cache"}
    small |= {"INPUT_SHORT_SIDE": 42}
    example = blocks("python.md", "python")[0].replace(
        'out="runs/mine"', f'out="runs/mine", settings={small}, epochs=1'
    )
    (project / "example.py").write_text(example)
    assert "(40, 48, 3)" in shell("python example.py", project, python.parent)
    assert (packages / "unite/py.typed").is_file()

    unite("init", tmp_path / "expected")

    def files(folder):
        found = (p for p in folder.rglob("*") if p.is_file() and p.suffix != ".pyc")
        return {path.relative_to(folder): path.read_bytes() for path in found}

    (tmp_path / "trial" / "report.html").unlink()
    assert files(tmp_path / "trial") == files(tmp_path / "expected")


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "const.yaml").write_text("mine")
    assert "const.yaml exists" in refusal("init", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_guide_to_own_data(trial, monkeypatch):
    monkeypatch.chdir(trial)
    monkeypatch.setattr("unite.labelling.judges._STEPS", 10)  # test_audit.py tests their verdicts
    small = "--set MTL.BACKBONE_TYPE=Mini --set MTL.WEIGHT_PER_TASK=random --set CACHE.DIR=cache"
    small += " --set INPUT_SHORT_SIDE=42"  # and so free of downloads
    shutil.copytree(trial / "mydata/val/images", trial / "photos")
    add_line(trial / "mydata/camera.json", '{"fx": 38, "fy": 38, "cx": 23.5, "cy": 19.5}')
    film(trial / "walk.mp4", [frame(0)["image"]] * 5)
    for index in range(200, 204):
        save(trial / f"mydata/train/images/{index}.png", frame(index)["image"])
    for index in range(200, 203):
        save(trial / f"mydata/train/seg/{index}.png", frame(index)["seg"])
    script = "".join(blocks("own-data.md", "sh") + blocks("improving.md", "sh"))
    script = re.sub("unite train mydata.*", rf"\g<0> --epochs 2 {small}", script)
    lines = [shlex.split(line, comments=True) for line in script.splitlines()]
    assert {program for program, *_ in lines} == {"unite"}
    assert "next against mine" in "".join(unite(*words).stdout for _, *words in lines)
    assert {"walk.mp4", "100.ply", "100.json"} < {
        path.name for path in trial.glob("predictions/*/*")
    }
    assert metrics(trial / "runs/mine")["depth_rmse"] > 0
    assert np.load(trial / "predictions/depth/100.npy").shape == (40, 48)
    assert (trial / "samples.png").is_file()
    assert 'alt="error"' in (trial / "report.html").read_text(encoding="utf-8")
