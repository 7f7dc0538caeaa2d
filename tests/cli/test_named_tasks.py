"""Tasks with names of their own, through every command."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import unite
from tests.support.commands import CONST, TINY_SETTINGS, assert_same_weights, figures, history
from tests.support.datasets import SIZES, frames, save, settings, write_folder
from unite.building import build
from unite.building.resolve import resolve
from unite.data.synthetic.rooms import CLASS_NAMES
from unite.settings.layers import Layer

TASKS = ["objects", "floor", "depth", "edge"]
FLOOR = CLASS_NAMES.index("floor")


def train(out, own, **more):
    own = {key: value for key, value in TINY_SETTINGS.items() if "ROOMS" not in key} | own
    return unite.train(CONST, out, settings=own, batch_size=2, **{"epochs": 1} | more)


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    root = write_folder(tmp_path_factory.mktemp("named") / "set")
    (root / "class_names.txt").rename(root / "objects_class_names.txt")
    (root / "floor_class_names.txt").write_text("other\nground\n")
    for split, index, maps in frames(SIZES):
        save(root / f"{split}/objects/{index}.png", maps["seg"])
        save(root / f"{split}/floor/{index}.png", 255 * (maps["seg"] == FLOOR).astype("B"))
    tasks = {"objects": {"KIND": "seg"}, "floor": {"KIND": "seg", "VALUE_MAP": {255: 1}}}
    return settings(root, tasks=TASKS, TASKS=tasks | {"edge": {"SOURCE": "objects"}})


@pytest.fixture(scope="module")
def run(named, tmp_path_factory):
    return train(tmp_path_factory.mktemp("named") / "run", named)


def test_each_segmentation_has_its_own_labels_classes_and_metrics(run):
    assert {"objects_mIoU", "floor_mIoU", "floor_loss", "depth_rmse", "edge_f"} < set(run.metrics)
    assert "mIoU" not in run.metrics
    details = json.loads((run.path / "details.json").read_text())
    assert list(details["objects"]["class_iou"]) == list(CLASS_NAMES)
    assert list(details["floor"]["class_iou"]) == ["other", "ground"]
    ground = sum((maps["seg"] == FLOOR).sum() for split, _, maps in frames(SIZES) if split == "val")
    assert sum(details["floor"]["confusion"][1]) == ground > 0


def test_it_checks_evaluates_predicts_scores_and_reports(named, run, tmp_path):
    found = unite.check(CONST, settings=named, sheet=tmp_path / "sheet.png")
    assert list(found["splits"]["val"]["tasks"]) == TASKS
    assert figures(unite.evaluate(run)) == pytest.approx(run.metrics, abs=0.05)
    unite.predict(run, f"{named['DATASET_DIR']}/val/images", tmp_path / "out")
    scores = figures(unite.score(CONST, tmp_path / "out", settings=named))
    assert scores == pytest.approx({key: run.metrics[key] for key in scores}, abs=0.05)
    assert {"objects_mIoU", "floor_mIoU", "edge_f"} < set(scores)
    unite.report(run, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(word in page for word in ("objects_mIoU", "floor_mIoU", "edge_f", "ground"))
    assert page.count('alt="error"') == 3 * len(TASKS)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="exporting needs a recent torch")
def test_it_exports_each_under_its_name(named, tmp_path):
    small = {"MTL.TASKS": ["objects", "floor", "edge"], "MODEL.FUSION": "shared"}
    run, stored = train(tmp_path / "run", named | small), {"task_class_names": ""}
    image, model = next(frames(SIZES))[2]["image"], unite.load(run)
    unite.export(run, tmp_path / "model.pt2", size=image.shape[:2])
    exported = torch.export.load(tmp_path / "model.pt2", extra_files=stored).module()
    outputs, expected = (
        exported(torch.tensor(image).permute(2, 0, 1)[None].float()),
        model.predict(image),
    )
    assert json.loads(stored["task_class_names"]) == model.task_class_names
    assert (outputs["floor"][0].argmax(0).numpy() == expected["floor"]).mean() > 0.99
    np.testing.assert_allclose(outputs["edge"][0, 0], expected["edge"], atol=1e-3)


def test_it_loads_without_its_data_and_keeps_its_kinds(named, tmp_path):
    data = shutil.copytree(named["DATASET_DIR"], tmp_path / "set")
    run = train(tmp_path / "run", named | {"DATASET_DIR": data, "MTL.TASKS": ["edge", "floor"]})
    shutil.rmtree(data)
    model = unite.load(run)
    assert (model.tasks, model.class_names) == (
        {"edge": "edge", "floor": "seg"},
        ["other", "ground"],
    )
    with pytest.raises(unite.UserError, match=r"TASKS\.floor\.KIND cannot change"):
        unite.load(run, settings={"TASKS.floor.KIND": "depth"})


def test_a_name_changes_nothing_but_the_names(tmp_path):
    plain = train(tmp_path / "plain", settings(root := write_folder(tmp_path), tasks=["seg"]))
    for old, new in [
        ("class_names.txt", "a_class_names.txt"),
        *((f"{s}/seg", f"{s}/a") for s in ("train", "val")),
    ]:
        (root / old).rename(root / new)
    own = train(tmp_path / "own", settings(root, tasks=["a"], TASKS__a__KIND="seg"))
    assert list(own.metrics.values()) == list(plain.metrics.values())
    assert list(own.metrics)[1:3] == ["a_loss", "a_mIoU"]


def test_it_resumes_exactly_and_refuses_another_option(named, tmp_path):
    steady = named | {"SCHEDULER": "Poly", "POLY_POWER": 0}
    whole, run = train(tmp_path / "whole", steady, epochs=2), train(tmp_path / "run", steady)
    with pytest.raises(unite.UserError, match=r"TASKS\.floor\.CLASS_BALANCE was"):
        unite.train(CONST, run, resume=True, settings={"TASKS.floor.CLASS_BALANCE": 1})
    unite.train(CONST, run, resume=True, epochs=2)
    assert_same_weights(run.path, whole.path)
    assert history(run.path)[-1] == history(whole.path)[-1]


@pytest.mark.slow
def test_847_classes_in_16_bit_masks(tmp_path):
    root, numbers = write_folder(tmp_path / "set"), np.zeros(256, np.uint16)
    numbers[[0, 1, 2, 3, 4, 5, 255]] = [0, 254, 255, 256, 511, 846, 65535]
    (root / "class_names.txt").write_text("\n".join(f"c{i}" for i in range(847)))
    areas = np.zeros(65536, int)
    for split, index, maps in frames(SIZES):
        save(root / f"{split}/seg/{index}.png", numbers[maps["seg"]])
        areas += (split == "val") * np.bincount(numbers[maps["seg"]].ravel(), minlength=65536)
    given = settings(root, tasks=["seg"], LOSS__CLASS_BALANCE=0.5)
    run = train(tmp_path / "run", given)
    cells = json.loads((run.path / "details.json").read_text())["seg"]["confusion_cells"]
    assert (np.bincount(cells["labels"], cells["pixels"], 847) == areas[:847]).all()
    assert (run.path / "details.json").stat().st_size < 847**2 / 4
    missed = sorted(set(np.flatnonzero(areas[:847])) - set(cells["predictions"]))
    assert run.results["never_predicted"]["seg"] == [f"c{number}" for number in missed]
    assert areas[255] > 0

    unite.predict(run, root / "val/images", tmp_path / "out")
    written = np.asarray(Image.open(tmp_path / "out/seg/100.png"))
    assert (written == unite.load(run).predict(root / "val/images/100.png")["seg"]).all()
    assert written.max() > 255
    for path in root.glob("val/seg/*"):
        save(tmp_path / "out/seg" / path.name, np.asarray(Image.open(path)).clip(max=846))
    assert unite.score(CONST, tmp_path / "out", settings=given)["mIoU"] == 100
    unite.report(run, tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 3e6


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"MTL.TASKS": ["floor"]}, "set TASKS.floor.KIND"),
        ({"MTL.TASKS": ["floor"], "TASKS": {"floor": None}}, "set TASKS.floor.KIND"),
        ({"MTL.TASKS": ["../x"]}, "cannot name a task"),
        ({"MTL.TASKS": ["train"], "TASKS.train.KIND": "seg"}, "cannot name a task"),
        ({"TASKS.seg.KIND": "depth"}, "Rename the task"),
        ({"TASKS.seg.KINDS": "seg"}, "Did you mean TASKS.seg.KIND"),
        ({"TASKS.floor": "seg"}, "TASKS.floor.KIND"),
        ({"MTL.TASKS": ["edge"], "TASKS.edge.SOURCE": "normal"}, "Name a segmentation"),
        ({"MTL.TASKS": ["edge"], "TASKS.edge.SOURCE": "edge"}, "Name a segmentation"),
        ({"MTL.TASKS": ["a"], "TASKS.a.KIND": "normal", "DATASET_NAME": "cityscapes"}, "no normal"),
    ],
)
def test_mistakes_are_named(given, message):
    with pytest.raises(unite.UserError, match=re.escape(message)):
        resolve([Layer(given, "test")])


@pytest.mark.parametrize(
    ("data", "countable"),
    [
        ("rooms", "box ball column"),
        ("cityscapes", "person rider car truck bus train motorcycle bicycle"),
    ],
)
def test_no_object_of_a_known_data_set_is_a_wall(data, countable):
    cfg = resolve([Layer({"DATASET_NAME": data, "MTL.TASKS": ["instances", "seg"]}, "the test")])
    assert build.tasks(cfg)["instances"].object_classes.names == [*countable.split(), "object"]
