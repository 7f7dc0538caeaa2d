"""The commands that score objects, or show their scores."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.commands import CONST, ROOT, SMALL_OWN_DATA, TINY_SETTINGS, metrics, sets, unite
from tests.support.datasets import save, settings
from tests.support.scenes import box, texture, write_map, write_shapes
from tests.support.searches import write_search
from tests.support.studies import in_this_process
from unite.labelling import audit, judges
from unite.reports.pictures import FramePictures
from unite.tasks import Instances
from unite.tasks.objects.drawing import outlined

CLASSES = ("background", "<b>red", "blue & co")
COLOURS = np.array([(20, 20, 20), (230, 40, 40), (40, 40, 230)], np.uint8)
Y, X = np.mgrid[:49, :65]


def discs(seed):
    """Return the ids and the classes of six discs, some of which touch."""
    rng = np.random.default_rng(seed)
    centres = np.mgrid[13:49:22, 12:65:20].reshape(2, -1) + rng.integers(-3, 4, (2, 6))
    gaps = np.hypot(Y[..., None] - centres[0], X[..., None] - centres[1])
    ids = (gaps.argmin(2) + 1) * (gaps.min(2) < 9)
    return ids.astype(np.uint16), np.array([0, 1, 1, 1, 2, 2, 2], np.uint8)[ids]


def write_discs(root):
    for split, first in (("train", 0), ("val", 100)):
        for seed in range(first, first + 6):
            ids, seg = discs(seed)
            for folder, values in (("images", COLOURS[seg]), ("instances", ids), ("seg", seg)):
                save(root / split / folder / f"{seed}.png", values)
    (root / "class_names.txt").write_text("\n".join(CLASSES))
    return root


def chosen(root, tasks=("seg", "instances")):
    quick = {"INPUT_SHORT_SIDE": 49, "TRAIN.OUTPUT_SIZE": [49, 49], "OPTIMIZER": "AdamW"}
    return TINY_SETTINGS | quick | {"MODEL.FUSION": "none"} | settings(root, tasks=tasks)


def results(*arguments):
    return json.loads(unite(*arguments, "--json").stdout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The data, a run with classes and objects, and a run of one step with objects alone."""
    folder = tmp_path_factory.mktemp("objects")
    root = write_discs(folder / "set")
    for name, tasks, steps in (("both", ("seg", "instances"), 45), ("alone", ("instances",), 1)):
        options = ("--batches", steps, "--batch-size", 2, *sets(chosen(root, tasks)))
        unite("train", CONST, "--out", folder / name, *options)
    return folder


def test_saved_mistakes_are_counted_by_class(folder, tmp_path):
    for seed in range(100, 106):
        ids, seg = discs(seed)
        if seed == 100:
            ids[ids == 2], ids[ids == 4] = 1, 0  # two red ones merge, and a blue one is missed
        if seed == 101:
            seg[ids == 3] = 2
        save(tmp_path / f"instances/{seed}.{'tif' if seed % 2 else 'png'}", 1000 * ids)
        save(tmp_path / f"seg/{seed}.png", seg)
    command = ("score", CONST, tmp_path, *sets(chosen(folder / "set")))
    scores = results(*command)
    of_all = scores["objects"]["instances"]
    assert [of_all[key] for key in ("true", "predicted", "merged", "missed")] == [36, 34, 2, 1]
    assert scores["count_error"] == pytest.approx(100 * 2 / 36)
    assert (
        scores["intervals"]["PQ"]["low"] < scores["PQ"] < scores["intervals"]["PQ"]["high"] <= 100
    )
    blue = of_all["classes"]["blue & co"]
    assert (blue["PQ"], blue["count_error"]) == pytest.approx((100 * 17 / 18, 100 * 2 / 18))
    lines = [" ".join(line.split()) for line in unite(*command).stdout.splitlines()]
    assert "blue & co 94.4 94.4 11.1 18 18 17 0 0 1 0" in lines


def test_a_saved_map_of_objects_is_scored_by_place(tmp_path):
    pairs = [(x, y) for x in range(3, 115, 22) for y in range(4, 120, 21)]
    plots = [(x + gap, y, x + gap + 6, y + 9) for x, y in pairs for gap in (0, 6)]  # in metres
    root, ids = tmp_path / "set", np.zeros((256, 256), np.uint32)
    write_map(root / "scene.tif", texture(256, 256))
    names = {"class": ["roof"] * len(plots)}
    write_shapes(root / "labels.geojson", [box(*plot) for plot in plots], "EPSG:4326", **names)
    write_shapes(root / "aoi.geojson", [box(-5, -5, 140, 140)])
    for number, (left, top, right, bottom) in enumerate(plots, 2**25):  # beyond float32
        ids[2 * top : 2 * bottom, 2 * left : 2 * right] = number

    def scores(predicted):
        write_map(tmp_path / "out/instances/scene.tif", predicted)
        data = sets(settings(root, tasks=["instances"]))
        return results("score", CONST, tmp_path / "out", *data)["objects"]["instances"]

    right, merged = scores(ids), scores(ids // 2)
    assert (right["PQ"], right["count_error"]) == (100, 0)
    assert merged["merged"] > right["true"] / 2


def test_training_evaluate_and_score_agree_and_ap_comes_on_request(folder, tmp_path):
    scores = results("evaluate", folder / "both", "--set", "TASKS.instances.AP=true")
    assert scores["objects"]["instances"]["matched"] > 0
    assert 0 < scores["AP"] <= scores["AP50"]
    assert "AP" not in (stored := metrics(folder / "both"))
    assert stored["PQ"] == pytest.approx(scores["PQ"], abs=0.1)
    unite("predict", folder / "both", folder / "set/val/images", "--out", tmp_path)
    saved = results("score", CONST, tmp_path, *sets(chosen(folder / "set")))
    assert saved["objects"] == scores["objects"]


def test_runs_are_compared_in_the_terminal_and_in_a_report(folder, tmp_path, page):
    runs = (folder / "alone", folder / "both")
    compared = results("evaluate", *runs)
    first, second = (run["PQ"] for run in compared["runs"].values())
    gap = compared["differences"]["both"]["PQ"]
    assert gap["low"] < gap["difference"] == second - first < gap["high"]
    assert unite("evaluate", *runs).stdout.count("All objects") == 2

    unite("report", *runs, "--out", tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    rows = [line.split("\t") for line in page.inner_text("#objects").splitlines()[1:]]
    assert [row[0] for row in rows[:4]] == ["All objects", "All objects", *CLASSES[1:]]
    assert rows[1][1:3] == ["both", f"{second:.1f}"]
    assert "its counts are off by" in page.inner_text(".opening")
    assert page.locator("img[alt^=mistakes]").count() > 0
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_picture_of_mistakes_counts_each_kind():
    true = torch.from_numpy(discs(0)[0].astype(np.int32))
    predicted = torch.tensor([0, 1, 1, 0, 4, 5, 6], dtype=torch.int32)[true]
    predicted[:2, :2] = 7
    frame = FramePictures(Instances("instances"), torch.zeros(3, 49, 65).byte(), true)
    assert list(frame.mistakes(predicted).legend) == ["2 merged", "0 split", "1 missed", "1 false"]


def test_an_overlay_outlines_objects_that_touch_and_leaves_the_background():
    ids = np.zeros((7, 12), np.int32)
    ids[1:6, 1:6], ids[1:6, 6:11], ids[0, 0] = 1, 2, -1
    drawn = np.array(outlined(Image.new("RGB", (12, 7), (90, 90, 90)), ids)).astype(int)
    change = abs(drawn - 90).max(2)
    assert not change[ids == 0].any()
    assert (change[3] > 100).nonzero()[0].tolist() == [1, 5, 6, 10]
    assert abs(drawn[3, 5] - drawn[3, 6]).max() > 100
    assert drawn[0, 0].max() < 45


def test_an_audit_finds_the_image_whose_objects_are_not_all_labelled(folder, tmp_path, monkeypatch):
    root = shutil.copytree(folder / "set", tmp_path / "set", ignore=shutil.ignore_patterns("seg"))
    save(root / "val/instances/103.png", discs(103)[0] * (discs(103)[0] > 2))
    monkeypatch.setattr(judges, "_STEPS", 100)
    monkeypatch.setattr(judges, "_BATCH", 128)
    monkeypatch.setattr(
        audit.Features, "__call__", lambda _, image: torch.tensor(np.array(image) / 25 - 4).float()
    )
    options = sets(SMALL_OWN_DATA | {"DATASET_DIR": root, "MTL.TASKS": ["instances"]})
    recipe = ROOT / "experiments/folder/dinov2.yaml"
    first, *_ = results("audit", recipe, "--out", tmp_path / "a.html", *options)["instances"]
    assert first["label"] == "val/instances/103.png"
    assert "is labelled background and looks like object" in first["finding"]


@pytest.mark.slow
def test_slots_change_no_bit_of_the_scores(folder):
    options = ("--set", "TASKS.instances.AP=true", "--per-frame")
    one, two = (results("evaluate", folder / "both", "--slots", n, *options) for n in (1, 2))
    assert (two["objects"], two["AP"]) == (one["objects"], one["AP"])


@pytest.mark.slow
def test_a_search_and_a_comparison_rank_by_the_objects_scores(folder, tmp_path, monkeypatch):
    spaces = chosen(folder / "set") | {"BASE_LR": {"type": "categorical", "vals": [1e-6, 0.003]}}
    searcher = {"name": "grid", "metric": "PQ", "max_length": {"batches": 45}}
    path = write_search(tmp_path, spaces, searcher)
    assert "PQ" in unite("search", path, "--out", tmp_path / "search").stdout
    assert "BASE_LR: 0.003" in (tmp_path / "search/best.yaml").read_text()

    in_this_process(monkeypatch)
    options = ("--seeds", 1, "--epochs", 1, *sets(chosen(folder / "set")))
    table = results("compare", CONST, "--out", tmp_path / "study", *options)["models"]
    assert table["shared"]["metrics"]["PQ"]["mean"] == metrics(tmp_path / "study/shared-0")["PQ"]
