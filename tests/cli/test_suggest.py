"""Choosing points, and answering about them in a browser."""

import csv
import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from playwright.sync_api import sync_playwright
from sklearn.linear_model import LogisticRegression

import unite
from tests.support.commands import CONST, ROOT, SMALL_OWN_DATA, refusal, sets
from tests.support.commands import unite as command
from tests.support.datasets import add_line, save, write_folder
from unite.data.points import read_points
from unite.labelling import choosing, pool
from unite.training.feature_cache import FeatureCache

RECIPE = ROOT / "experiments/folder/dinov2.yaml"
COLOURS = {"red": (200, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 200)}
SMALL = SMALL_OWN_DATA | {"INPUT_SHORT_SIDE": 97}
HOSTILE = '</script><b>"a", b; 壁'


def truth(image, x):
    return list(COLOURS)[(int(image.rpartition("/")[2][0]) + (x >= 64)) % 3]


@pytest.fixture
def photos(tmp_path):
    """Each has two halves, of two of three colours."""
    for name in (f"{number} <i>&,.png" for number in range(8)):
        row = np.array([COLOURS[truth(name, x)] for x in range(129)], "B")
        save(tmp_path / "data/images" / name, np.tile(row, (97, 1, 1)))
    return tmp_path / "data"


def suggest(root, count=6, run=None, **more):
    own = SMALL | {"DATASET_DIR": root} | more
    return unite.suggest(RECIPE, root.parent / "q.html", count=count, run=run, settings=own)


def answer(root, questions):
    new = not (root / "points.csv").exists()
    with (root / "points.csv").open("a", newline="") as file:
        rows = [[q["image"], q["x"], q["y"], truth(q["image"], q["x"])] for q in questions]
        csv.writer(file).writerows([["image", "x", "y", "class"]] * new + rows)


def test_the_loop_from_no_labels_to_a_run_and_on(photos, tmp_path, monkeypatch):
    cached = {"CACHE.ENABLED": True, "CACHE.DIR": tmp_path / "cache", "TRAIN.VIEWS": 1}
    first = suggest(photos, 24, **cached)
    assert first == suggest(photos, 24, **cached)
    assert {truth(q["image"], q["x"]) for q in first} == set(COLOURS)
    assert [q["classes"] for q in first] == [[]] * 24
    answer(photos, first)

    second = suggest(photos, 24, **cached)
    places = [(q["image"], q["x"], q["y"]) for q in (*first, *second)]
    assert len(set(places)) == 48
    assert sum(q["classes"][0] == truth(q["image"], q["x"]) for q in second) > 16

    own = SMALL | cached | {"DATASET_DIR": photos, "BASE_LR": 0.01}
    run = unite.train(RECIPE, tmp_path / "run", settings=own, batches=20, batch_size=4)
    (photos / "points.csv").unlink()  # so that only the run can know the classes
    computed, compute = [], FeatureCache._compute
    monkeypatch.setattr(FeatureCache, "_compute", lambda *a: computed.append(1) or compute(*a))
    third = suggest(photos, 24, run, **cached)
    assert len(computed) < 8
    model = unite.load(run)
    guesses = [model.predict(photos / q["image"])["seg"][q["y"], q["x"]] for q in third]
    names = [model.class_names[guess] for guess in guesses]
    assert sum(name == q["classes"][0] for q, name in zip(third, names, strict=True)) > 16

    shutil.rmtree(tmp_path / "cache")  # the run's own
    other = cached | {"CACHE.DIR": tmp_path / "other"}
    for changes in ({"CACHE.ENABLED": False}, {"CACHE.LIMIT_GB": 1e-9}, {}):
        suggest(photos, 6, run, **other | changes)
        assert not (tmp_path / "cache").exists()
        assert bool(list(tmp_path.glob("other/*/??/*"))) == (not changes)


def test_masks_teach_and_are_not_asked_about(tmp_path):
    root = write_folder(tmp_path / "data", [(97, 129)] * 3)
    given = sets(SMALL | {"DATASET_DIR": root})
    assert "labelled already" in refusal("suggest", RECIPE, "--out", tmp_path / "q.html", *given)
    (root / "train/seg/1.png").unlink()
    result = command("suggest", RECIPE, "--count", 999, "--out", tmp_path / "q.html", *given)
    assert "leave only" in result.stderr
    assert "points in 1 images" in result.stdout
    assert all(q["classes"] and q["image"] == "train/images/1.png" for q in suggest(root))


def test_what_it_cannot_work_on_is_refused(photos, tmp_path):
    out = ["--out", tmp_path / "q.html"]
    assert "your data set's folder" in refusal("suggest", CONST, *out)
    (photos / "images/bad.png").write_text("no picture")
    with pytest.raises(unite.UserError, match=r"bad\.png cannot be read"):
        suggest(photos)
    assert len(suggest(photos, SKIP_BAD_FRAMES=True)) == 6
    add_line(photos / "points.csv", "x,y,z")
    with pytest.raises(unite.UserError, match=r"points\.csv is where the answers go"):
        suggest(photos)


def test_the_probe_is_scikit_learns_logistic_regression():
    classes = torch.arange(300) % 5 % 3
    features = torch.randn(300, 6) + torch.eye(6)[classes]
    weights = ((classes.bincount() + 1.0) ** -0.5)[classes].numpy()
    theirs = LogisticRegression(C=1 / 40, tol=1e-8).fit(features, classes, weights / weights.mean())
    ours = choosing.probe(features, classes, 3, features)
    assert np.abs(ours.numpy() - theirs.predict_proba(features)).max() < 2e-3


def test_it_asks_where_the_doubt_is_and_covers_that():
    groups = torch.arange(1200) % 6
    unit = choosing.directions(10 * torch.eye(8)[groups] + torch.randn(1200, 8))
    sure = torch.where(groups < 3, 0.999, 0.5)
    likelihoods = torch.stack([sure, 1 - sure], 1)
    chosen = choosing.choose(unit, likelihoods, 30, torch.Generator().manual_seed(0))
    assert (len(set(chosen.tolist())), set(groups[chosen].tolist())) == (30, {3, 4, 5})


def test_of_many_frames_it_looks_at_the_same_few_in_every_round():
    class Many(list):
        name = list.__getitem__

        def labelled(self, index):
            return {"seg": "points.csv"} if index in answered else {}

    frames, answered = Many(f"{n}.jpg" for n in range(100_000)), set()
    first = [member.number for member in pool.members(frames, None, 500)]
    answered = {*first[::3], 7}
    second = {member.number for member in pool.members(frames, None, 1000)}
    assert len(first) == len(second) == 1000
    assert second - set(first) == {7}


@contextmanager
def browser(folder):
    """With a profile on disk, as a user's has."""
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs chromium on PATH")
    with sync_playwright() as playwright:
        own = playwright.chromium.launch_persistent_context(folder / "me", executable_path=chromium)
        page, events = own.new_page(), []
        page.on("request", lambda request: events.append(request.url))
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda event: events.append(str(event)))
        page.goto((folder / "q.html").as_uri())
        yield page
        own.close()
    assert [e for e in events if not e.startswith(("data:", "file:", "blob:"))] == []


def saved(page, path):
    with page.expect_download() as download:
        page.keyboard.press("Control+s")
    assert download.value.suggested_filename == "points.csv"
    download.value.save_as(path)
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=";"))


def test_the_page_saves_names_that_a_spreadsheet_leaves_alone(photos, tmp_path):
    add_line(photos / "points.csv", "image;x;y;class")
    names = ["=1+1", "007", "May 5", "'+a", "sofa"]
    suggest(photos, len(names))
    with browser(tmp_path) as page:
        for name in names:
            page.keyboard.press("/")
            page.keyboard.insert_text(name)
            page.keyboard.press("Enter")
        rows = saved(page, photos / "points.csv")
    assert [row[3] for row in rows[1:]] == ["'=1+1", "'007", "'May 5", "''+a", "sofa"]
    assert [row.point.name for row in read_points(photos / "points.csv").rows] == names


def test_the_page_in_a_browser(photos, tmp_path):
    earlier = [["who", "Class", "x", "y", "image"], ["me", "red", "5", "5", "0 <i>&,.png"]]
    add_line(photos / "points.csv", "\n".join(map(";".join, earlier)))
    asked = suggest(photos, 7)
    with browser(tmp_path) as page:
        keys = page.keyboard
        assert page.inner_text("#name") == asked[0]["image"]
        ring, frame = (page.locator(name).bounding_box() for name in ("#ring", "#frame"))
        for axis, side, pixels in (("x", "width", 129), ("y", "height", 97)):
            share = (ring[axis] + ring[side] / 2 - frame[axis]) / frame[side]
            assert share * pixels == pytest.approx(asked[0][axis] + 0.5, abs=0.3)
        keys.press("1")
        keys.type("green 2\n")
        keys.press("Space")
        keys.press("/")
        keys.insert_text(HOSTILE)
        keys.press("Enter")
        keys.type("GRE\n")
        keys.press("ArrowLeft")
        assert page.inner_text("#count") == "4 of 7"
        assert page.locator("#choices b").count() == 0
    with browser(tmp_path) as page:
        assert page.inner_text("#count") == "4 of 7"
        page.keyboard.type("reen\n")
        page.get_by_role("button", name="red").click()
        page.click("#skip")
        assert page.is_visible("#done")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

        saved(page, tmp_path / "left among the downloads.csv")

    later = suggest(photos, 2, **{"MTL.LOSS_FACTORS": [1, 2]})
    with browser(tmp_path) as page:
        rows = saved(page, photos / "points.csv")
    names = ["red", "green 2", "", HOSTILE, "green 2", "red", ""]
    given = zip(names, asked, strict=True)
    assert rows == earlier + [["", n, str(q["x"]), str(q["y"]), q["image"]] for n, q in given]
    assert len(later) == 2
    assert set(suggest(photos)[0]["classes"]) == {"red", "green 2", HOSTILE}
