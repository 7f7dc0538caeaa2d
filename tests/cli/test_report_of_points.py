"""Reports and audits of a data set that has only points."""

import base64
import io
import json
import re
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

import unite
from tests.support.commands import CONST, TINY, sets
from tests.support.commands import unite as command
from tests.support.datasets import add_line, save
from tests.support.labelling import COLOURS, SMALL, truth
from unite.labelling import audit, judges
from unite.reports.examples import _ranked
from unite.tasks.class_scores import class_scores
from unite.tasks.colours import class_colours

PLACES = [(10, 12), (40, 80), (90, 30), (120, 60)]


@pytest.fixture
def root(tmp_path):
    """Line 7 of its points.csv is wrong."""
    add_line(tmp_path / "data/points.csv", "image,x,y,class")
    for number in range(8):
        image = f"{'train' if number < 6 else 'val'}/images/{number}.png"
        row = np.array([COLOURS[truth(image, x)] for x in range(129)])
        noise = np.random.default_rng(number).integers(50, size=(97, 129, 3))
        save(tmp_path / "data" / image, (row + noise).astype("B"))
        for x, y in PLACES:
            name = "red" if (number, x) == (1, 40) else truth(image, x)
            name = name.title() if number == 5 else name
            add_line(tmp_path / "data/points.csv", f"{image},{x},{y},{name}")
    return tmp_path / "data"


def first_picture(page, title):
    address = re.search(rf'base64,([^"]*)" alt="{title}"', page.read_text())[1]
    return np.array(Image.open(io.BytesIO(base64.b64decode(address))))


def test_points_are_counted_and_drawn_as_marks_on_the_photo(root, tmp_path):
    own = sets({"DATASET_NAME": "folder", "DATASET_DIR": root, "MTL.TASKS": ["seg"]})
    printed = command("train", CONST, "--out", tmp_path / "run", "--batches", 2, *TINY, *own).stdout
    counts = Counter(truth(f"{number}.png", x) for number in (6, 7) for x, _ in PLACES)
    for name, count in counts.items():
        assert re.search(rf"^{name} .* - +{count} points .*points give no area", printed, re.M)
    scores = unite.evaluate(tmp_path / "run")["classes"]["seg"]
    assert {name: of["points"] for name, of in scores.items()} == counts

    unite.report(tmp_path / "run", page := tmp_path / "report.html")
    image = re.search(r"</b> (val/images/\d.png)", page.read_text())[1]
    label, colours = (
        first_picture(page, "label"),
        dict(zip(scores, class_colours([*scores]), strict=True)),
    )
    scale = len(label) / 97
    for x, y in PLACES:
        seen = label[round(scale * (y + 0.5)), round(scale * (x + 0.5))]
        assert seen.tolist() == pytest.approx(colours[truth(image, x)], abs=25)
    assert np.abs(label.astype(int) - first_picture(page, "input")).mean() < 4


def test_an_audit_names_the_row_and_the_place(root, tmp_path, monkeypatch):
    monkeypatch.setattr(judges, "_STEPS", 100)
    monkeypatch.setattr(judges, "_BATCH", 256)
    monkeypatch.setattr(audit.Features, "__call__", lambda _, x: torch.tensor(np.array(x)) / 50)
    found = command("audit", root, "--out", tmp_path / "a.html", "--json", *sets(SMALL)).stdout
    first = json.loads(found)["seg"][0]
    assert first["points"] == [{"line": 7, "x": 40, "y": 80, "class": "red", "looks_like": "green"}]
    assert "line 7, at x=40, y=80, is red and looks like green" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize(
    ("errors", "ranks"),
    [([100, 100, 100], "III"), ([100, 20, 100, 100], "BIWW"), ([5], "I"), ([9, 3, 6], "BWW")],
)
def test_no_frame_is_called_best_that_is_all_wrong(errors, ranks):
    rows = _ranked([{"error": error} for error in errors], 100)
    assert "".join(row["rank"][0] for row in rows) == ranks


def test_each_missing_figure_has_its_reason():
    confusion = [[8, 0, 2, 0], [5, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]]
    ious = dict(zip("abcd", [100 * 8 / 15, 0.0, 0.0, float("nan")], strict=True))
    scores = class_scores({"confusion": confusion, "class_iou": ious})
    assert [of["note"].partition(",")[0] for of in scores.values()] == [
        *("", "never predicted", "predicted but never labelled", "no scored pixel has it")
    ]
    for of in scores.values():
        assert (
            bool(of["note"]) == np.isnan([of[key] for key in ("precision", "recall", "area")]).any()
        )
