"""Which folder may import what, and what is uploaded."""

import ast
import subprocess
import sys

import pytest
from determined.common.context import read_v1_context

from tests.support.commands import ROOT, unite
from unite.modules import predictor
from unite.settings.values import MIN_SIDE
from unite.utils.trial_folders import code_files

LAYERS = [
    {"__main__", "unite"},
    {"cli"},
    {"__init__"},
    {"api", "plugins"},
    {"studies"},
    {"pulling"},
    {"model_def", "labelling", "planning", "searching"},
    {"training"},
    {"reports"},
    {"inference"},
    {"storage"},
    {"building"},
    {"tasks", "settings"},
    {"measuring"},
    {"data", "modules"},
    {"utils"},
]
DEPTH = {room: depth for depth, rooms in enumerate(LAYERS) for room in rooms}
DEEPEST_USER = {"determined": "training", "yacs": "building", "click": "cli", "optuna": "searching"}
SOURCE = [path for path in code_files(ROOT) if path.suffix == ".py"]


def nodes(path, *kinds):
    return [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, kinds)]


def imports(path):
    for node in nodes(path, ast.Import, ast.ImportFrom):
        start = f"{'.' * node.level}{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from ((start + alias.name).split(".") for alias in node.names)


@pytest.mark.parametrize("room", sorted(DEPTH))
def test_imports_start_with_unite_and_run_one_way(room):
    paths = [path for path in SOURCE if path.relative_to(ROOT).parts[0] in (room, f"{room}.py")]
    assert paths
    for path in paths:
        for top, *rest in imports(path):
            if top == "unite":
                other = rest[0] if rest else "__init__"
                assert other == room or DEPTH[other] > DEPTH[room], f"{path} imports {other}"
            else:
                assert top, f"{path} has a relative import"
                assert top not in DEPTH, f"{path} imports {top} without unite."
                assert DEPTH[room] <= DEPTH[DEEPEST_USER.get(top, room)], f"{path} imports {top}"


def test_every_source_file_has_a_layer():
    assert {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in SOURCE} == set(DEPTH)
    assert {path.suffix for path in ROOT.glob("experiments/*/*")} == {".yaml"}


def test_only_the_harness_sets_another_objects_private_attribute():
    assert {
        path.name
        for path in SOURCE
        for node in nodes(path, ast.Attribute)
        if isinstance(node.ctx, ast.Store) and node.attr[0] == "_"
        if ast.unparse(node.value) != "self"
    } == {"harness.py"}


def test_only_code_and_recipes_are_uploaded_whatever_the_folders_are_called(tmp_path):
    unite("init", tmp_path)
    wanted = {path for path in tmp_path.rglob("*") if path.is_file() and path.name[0] != "."}
    mine = ["mine.py", "mine.yaml", "extra/layers/gate.py", "experiments/mine.yaml"]
    junk = [
        *(
            "photo.jpg",
            "report.html",
            "runs/report.html",
            ".venv/bin/activate_this.py",
            ".git/HEAD",
        ),
        *("env/bin/ruff", "env/lib/python3.11/site-packages/torch/nn.py", "data/nyuv2/img/1.jpg"),
        *("runs/a/config.yaml", "runs/a/checkpoints/b/code/model_def.py", "photos/1.jpg"),
        *("offline-bundle/yacs.whl", "modules/__pycache__/branch.pyc", "tests/test_a.py"),
    ]
    for name in (*mine, *junk):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
    uploaded = {tmp_path / file.path for file in read_v1_context(tmp_path) if file.content}
    assert uploaded == {path for path in wanted if path.stat().st_size} | {
        tmp_path / n for n in mine
    }


def test_reading_settings_needs_no_torch():
    modules = [f"unite.settings.{path.stem}" for path in ROOT.glob("settings/[a-z]*.py")]
    script = f"import sys, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
    assert MIN_SIDE == predictor.MIN_SIDE
