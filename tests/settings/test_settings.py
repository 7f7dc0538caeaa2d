import re
from pathlib import Path

import pytest

from tests.support.commands import ROOT
from unite.building.resolve import resolve
from unite.cli.options import Assignments
from unite.settings.hyperparameters import read_hyperparameters
from unite.settings.layers import Layer, flatten, plain
from unite.utils.errors import UserError


def command_line_layer(assignments):
    return Layer(Assignments(assignments), "--set", Path.cwd())


def with_set(*assignments, under=None):
    return resolve([Layer(under or {}, "file"), command_line_layer(assignments)])


def from_file(folder, text, **hparams):
    (folder / "settings.yaml").write_bytes(text.encode())
    raw = {"global_batch_size": 2, "config": "settings.yaml", **hparams}
    return read_hyperparameters(raw, folder).layers


def test_the_defaults_are_the_published_ones(tmp_path):
    cfg = resolve(from_file(tmp_path, ""))
    assert cfg.MTL.N_OUTPUT_PER_TASK == [40, 3]
    assert cfg.MTL.LOSS_FACTORS == [1, 20]
    assert cfg.MTL.WEIGHT_PER_TASK == ["imagenet", "imagenet"]
    assert (cfg.MTL.BACKBONE_TYPE, cfg.TRAIN.OUTPUT_SIZE) == ("VGG16V1", [321, 321])
    assert resolve([Layer(plain(cfg), "itself")]) == cfg


def test_later_layers_win(tmp_path):
    text = "BASE_LR: 1\nMOMENTUM: .1\nPOLY_POWER: 1\nMODEL:\n  SHORTCUT: False"
    layers = from_file(tmp_path, text, BASE_LR=2, MOMENTUM=0.2, MODEL={"SIMILARITY": "bilinear"})
    cfg = resolve([*layers, command_line_layer(["BASE_LR=3"])])
    assert (cfg.BASE_LR, cfg.MOMENTUM, cfg.POLY_POWER) == (3, 0.2, 1)
    assert (cfg.MODEL.SHORTCUT, cfg.MODEL.SIMILARITY) == (False, "bilinear")


def test_a_file_in_the_published_style(tmp_path):
    text = (
        "\ufeffBASE_LR: 1e-3\r\nUNITES_FACTOR: 100\r\nHEAD_FACTOR: 100.\r\nTEST:\r\n"
        "TRAIN:\r\n  OUTPUT_SIZE: (65, 97)\r\n  RANDOM_CROP: no\r\n"
        "MTL:\r\n  TASKS: ('normal', 'seg')\r\nMODEL:\r\n  N_PATCHES: (2, (2, 3), 4, 4, 4)\r\n"
    )
    cfg = resolve(from_file(tmp_path, text, debug=True))
    assert [repr(cfg[k]) for k in ("BASE_LR", "UNITES_FACTOR")] == ["0.001", "100.0"]
    assert (cfg.TRAIN.OUTPUT_SIZE, cfg.TRAIN.RANDOM_CROP) == ([65, 97], False)
    assert (cfg.MTL.N_OUTPUT_PER_TASK, cfg.MODEL.N_PATCHES[:2]) == ([3, 40], [2, [2, 3]])


@pytest.mark.parametrize("tasks", ["[normal]", "(normal,)", "('normal',)", '["normal"]', "normal"])
def test_changing_the_tasks_alone_is_a_complete_change(tasks):
    lists = {
        "LOSS_FACTORS": [1, 5],
        "N_OUTPUT_PER_TASK": [40, 3],
        "WEIGHT_PER_TASK": ["Seg", "Normal"],
    }
    mtl = with_set(f"MTL.TASKS={tasks}", under={"MTL": lists}).MTL
    assert (mtl.LOSS_FACTORS, mtl.N_OUTPUT_PER_TASK, mtl.WEIGHT_PER_TASK) == ([5], [3], ["Normal"])


def test_an_added_task_gets_its_defaults():
    lists = {"TASKS": ["normal"], "LOSS_FACTORS": [5], "WEIGHT_PER_TASK": "random"}
    mtl = with_set("MTL.TASKS=[seg, normal]", under={"MTL": lists}).MTL
    assert (mtl.LOSS_FACTORS, mtl.WEIGHT_PER_TASK) == ([1, 5], ["random", "random"])


def test_search_spaces_without_a_master(tmp_path):
    layers = from_file(
        tmp_path,
        "",
        BASE_LR={"type": "log", "base": 10, "minval": -2, "maxval": -1},
        MOMENTUM={"type": "const", "val": 0.5},
        MODEL={"N_PATCHES": {"type": "categorical", "vals": [[2] * 5, [4] * 5]}},
    )
    cfg = resolve(layers)
    assert (cfg.BASE_LR, cfg.MOMENTUM, cfg.MODEL.N_PATCHES) == (0.01, 0.5, [2] * 5)


def test_paths_start_from_where_they_were_written(tmp_path, monkeypatch):
    (tmp_path / "here" / "run (1)").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    layers = from_file(tmp_path, "DATASET_DIR: nyu/")
    given = ["MTL.WEIGHT_PER_TASK=(run (1), w.pth)", "MTL.WEIGHT_DIR=~/2024"]
    cfg = resolve([*layers, command_line_layer(given)])
    assert Path(cfg.DATASET_DIR) == tmp_path / "nyu"
    assert Path(cfg.MTL.WEIGHT_DIR) == tmp_path / "home" / "2024"
    assert [str(tmp_path / "here" / "run (1)"), "w.pth"] == cfg.MTL.WEIGHT_PER_TASK


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("BASE_RL=1", "'BASE_RL' is unknown. Did you mean BASE_LR"),
        ("SIMILARITY=bilinear", "Did you mean MODEL.SIMILARITY"),
        ("MODEL=3", "'MODEL' is unknown"),
        ("BASE_LR", "expected KEY=VALUE"),
        ("BASE_LR=fast", "BASE_LR must be a number from 0, not 'fast'"),
        ("BASE_LR=nan", "BASE_LR must be a number"),
        ("BASE_LR=-1", "BASE_LR must be a number from 0"),
        ("TEST.LIMIT=1.5", "TEST.LIMIT must be a whole number"),
        ("MODEL.SHORTCUT=maybe", "MODEL.SHORTCUT must be true or false"),
        ("MODEL.SIMILARITY=aditive", "MODEL.SIMILARITY: the value 'aditive' is unknown. Did you"),
        ("MODEL.OUTPUT_STRIDE=32", "MODEL.OUTPUT_STRIDE must be 8 or 16"),
        ("MODEL.N_PATCHES=[4, 4]", "one entry for each of VGG16V1's 5 stages"),
        ("MODEL.N_PATCHES=[4, 4, 4, 4, 0]", "MODEL.N_PATCHES must be a list in which"),
        ("MODEL.INIT_WEIGHTS=[1, 2, 3]", "MODEL.INIT_WEIGHTS is [1.0, 2.0, 3.0]"),
        ("TRAIN.OUTPUT_SIZE=321", "TRAIN.OUTPUT_SIZE must be a list of 2"),
        ("TRAIN.OUTPUT_SIZE=[8, 8]", "at least 32 pixels"),
        ("TRAIN.SCALE_RANGE=[2, 1]", "Put the smaller one first"),
        ("MTL.TASKS=[seg", "MTL.TASKS must be a list"),
        ("MTL.TASKS=[]", "one task or more"),
        ("MTL.TASKS=[seg, seg]", "each once"),
        ("MTL.TASKS=[normals]", "Did you mean normal?"),
        ("MTL.LOSS_FACTORS=[1]", "MTL.LOSS_FACTORS is [1.0], but MTL.TASKS is"),
        ("MTL.N_OUTPUT_PER_TASK=[13, 3]", "need [40, 3]"),
        ("LABELS.VALUE_MAP=255", "must be a mapping such as {255: 1}"),
        ("LABELS.VALUE_MAP={255: 40}", "turns 255 into 40"),
        ("LABELS.COLORS=[[0, 0, 256]]", "[red, green, blue]"),
        ("LABELS.COLORS=[black, [0, 0, 0]]", "a colour twice"),
        ("LABELS.DEPTH_UNIT=feet", "must be m, cm, mm"),
        ("MOMENTUM=0.99", "set CYCLE_MOMENTUM to false"),
    ],
)
def test_mistakes_are_named(assignment, message):
    with pytest.raises(UserError, match=re.escape(message)):
        with_set(assignment)


@pytest.mark.parametrize(
    ("text", "hparams", "message"),
    [
        ("MODEL:\n\tSHORTCUT: true", {}, "settings.yaml, line 2: not valid YAML"),
        ("BASE_LR: 1\nBASE_LR: 2", {}, "settings.yaml, line 2: not valid YAML"),
        ("BASE_LR:\xa01\nMOMENTUM: 0", {}, "Replace its tabs and no-break spaces"),
        ("- BASE_LR", {}, "settings.yaml must hold KEY: VALUE"),
        ("MODEL: {SHORTCUTS: true}", {}, "settings.yaml: the setting 'MODEL.SHORTCUTS'"),
        ("", {"config": "absent.yaml"}, "absent.yaml, which is not a file"),
        ("", {"num_workers": 2}, "Did you mean n_workers"),
        ("", {"batch_size": 2}, "Did you mean global_batch_size"),
        ("", {"base_lr": 2}, "Did you mean BASE_LR"),
        ("", {"BASE_LR": {"type": "log"}}, "no complete search space"),
    ],
)
def test_mistakes_in_files_are_named(tmp_path, text, hparams, message):
    with pytest.raises(UserError, match=re.escape(message)):
        resolve(from_file(tmp_path, text, **hparams))


BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(9)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 200_001, "has over 200,000 characters"),
        ("A: " + "[" * 21 + "]" * 21, "nests over 20 levels"),
        ("A: " + "[" * 100_000, "nests over 20 levels"),
        ("A: &a [*a]", "nests over 20 levels"),
        (BOMB, "holds over 50,000 values"),
    ],
    ids=range(5),
)
def test_limits_on_a_file(tmp_path, text, message):
    with pytest.raises(UserError, match=f"settings.yaml {message}"):
        from_file(tmp_path, text)


@pytest.mark.parametrize(
    "given", ["{255: 1, 0: 0}", "{0:0,255:1}", "[[255, 1], (0, 0)]", {"255": 1, 0: 0}]
)
def test_a_value_map_in_any_form(given):
    cfg = resolve([Layer({"LABELS": {"VALUE_MAP": given, "DEPTH_UNIT": "1/256"}}, "test")])
    assert (cfg.LABELS.VALUE_MAP, cfg.LABELS.DEPTH_UNIT) == ([[0, 0], [255, 1]], 0.00390625)


def test_the_manuals_defaults_can_be_typed_as_they_stand():
    rows = re.findall(
        r"^\| `([A-Z0-9_.]+)` \| (.*?) \|", (ROOT / "docs/settings.md").read_text(), re.M
    )
    assert len(rows) > 50
    stated = [f"{key}={value.strip('`')}" for key, value in rows if value.startswith("`")]
    assert flatten(with_set(*stated)) == flatten(with_set())
