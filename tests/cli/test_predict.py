import os
import shutil
import subprocess
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import softmax

from tests.support.commands import (
    BIN,
    CONST,
    TINY,
    TINY_SETTINGS,
    figures,
    metrics,
    offline_environment,
    refusal,
    sets,
    unite,
)
from tests.support.datasets import settings, write_folder, write_list_layout
from unite import load
from unite.data.synthetic.rooms import Rooms
from unite.inference.predict.names import name_predictions
from unite.modules import predictor

ROOMS = Rooms("val", 5, (40, 48))


def save_room(path, index=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    ROOMS.read(index, {}).image.save(path)
    return path


def test_scoring_the_predictions_equals_evaluating(tiny_run, tmp_path):
    for index in range(5):
        save_room(tmp_path / "photos" / ROOMS.name(index), index)
    (tmp_path / "photos" / "._val_00000.png").write_text("a resource fork")
    unite("predict", tiny_run, tmp_path / "photos", "--out", tmp_path / "out")

    mask, normal = (
        Image.open(tmp_path / "out/seg/val_00003.png"),
        np.load(tmp_path / "out/normal/val_00003.npy"),
    )
    assert (mask.mode, mask.size, normal.shape) == ("P", (48, 40), (40, 48, 3))
    assert np.linalg.norm(normal, axis=-1) == pytest.approx(1, abs=1e-5)
    assert len(list(tmp_path.glob("out/preview/*.png"))) == 5

    score = unite("score", CONST, tmp_path / "out", *sets(TINY_SETTINGS), "--json")
    expected = {k: v for k, v in metrics(tiny_run).items() if not k.endswith("_loss")}
    assert figures(score.stdout) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("tasks", [("depth", "normal", "seg"), ("depth",)])
def test_they_are_equal_with_windows_mirrors_scales_and_mixed_sizes(tmp_path, monkeypatch, tasks):
    monkeypatch.setattr(predictor, "_STRIP_PIXELS", 1000)
    root, run = write_folder(tmp_path / "set", [(40, 48), (77, 53), (40, 48)]), tmp_path / "run"
    data = sets(settings(root, "folder", tasks))
    unite("train", CONST, "--out", run, "--epochs", 2, *TINY, *data)
    inference = sets(
        {"INFERENCE.WINDOW": [32, 32], "INFERENCE.MIRROR": True, "INFERENCE.SCALES": [1, 1.5]}
    )
    unite("predict", run, root / "val/images", "--out", tmp_path / "out", *inference)
    scored = figures(unite("score", CONST, tmp_path / "out", *data, "--json").stdout)
    evaluated = figures(unite("evaluate", run, *inference, "--batch-size", 1, "--json").stdout)
    assert scored == pytest.approx(
        {k: v for k, v in evaluated.items() if "_loss" not in k}, abs=1e-6
    )
    assert abs(scored["depth_rmse"] - metrics(run)["depth_rmse"]) > 1e-4


def test_one_unreadable_image_does_not_stop_the_rest(tiny_run, tmp_path):
    for name in ("a.png", "c.png"):
        save_room(tmp_path / "in" / name)
    (tmp_path / "in" / "b.jpg").write_bytes(b"")
    Image.new("RGB", (5000, 1)).save(tmp_path / "in" / "line.png")
    assert "1 of 4 images could not be read" in refusal(
        "predict", tiny_run, tmp_path / "in", "--out", tmp_path
    )
    assert sorted(path.stem for path in tmp_path.glob("seg/*")) == ["a", "c", "line"]


@pytest.mark.slow
def test_a_large_photo_needs_little_memory_and_no_data_or_network(tmp_path):
    """Its 40 classes' logits alone would take 3.8 GB."""
    root, run = write_list_layout(tmp_path / "nyu"), tmp_path / "run"
    unite("train", CONST, "--out", run, "--batches", 1, *TINY, *sets(settings(root, "nyud")))
    shutil.rmtree(root)
    ROOMS.image(0).resize((6000, 4000)).save(tmp_path / "photo.jpg")
    command = [BIN / "unite", "predict", run, tmp_path / "photo.jpg", "--out", tmp_path / "out"]
    process = subprocess.Popen(command, env=offline_environment(tmp_path))
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    assert usage.ru_maxrss < 3_000_000  # kilobytes
    assert Image.open(tmp_path / "out/seg/photo.png").size == (6000, 4000)
    shutil.rmtree(tmp_path / "out")


def test_colliding_stems_keep_their_paths(tiny_run, tmp_path):
    for name in ("a/x.png", "b/x.png", "b/y.1.JPG", "z.png", "z.jpg"):
        save_room(tmp_path / "in" / name)
    unite("predict", tiny_run, tmp_path / "in", "--out", tmp_path / "out")
    seg = tmp_path / "out" / "seg"
    names = sorted(path.relative_to(seg).as_posix() for path in seg.rglob("*.png"))
    assert names == ["a/x.png", "b/x.png", "y.1.png", "z.jpg.png", "z.png.png"]


def test_a_rotated_photo_is_predicted_upright(tiny_run, tmp_path):
    image, exif = Image.open(save_room(tmp_path / "upright.png")), Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).convert("RGBA").save(tmp_path / "phone.png", exif=exif)
    unite("predict", tiny_run, tmp_path, "--out", tmp_path / "out")
    assert np.array_equal(*(np.load(path) for path in tmp_path.glob("out/normal/*")))


def test_linked_folders_count_and_earlier_predictions_do_not(tiny_run, tmp_path):
    photos = save_room(tmp_path / "photos" / "a.png").parent
    (photos / "more").symlink_to(save_room(tmp_path / "elsewhere" / "b.png").parent)
    for _ in range(2):
        assert (
            "2 images" in unite("predict", tiny_run, photos, "--out", photos, "--overwrite").stdout
        )


def test_only_its_own_files_are_passed_over_and_it_says_so(tiny_run, tmp_path):
    for name in ("a.png", "depth/mine.png", "seg/mine too.jpg", "preview/mine.jpg"):
        save_room(tmp_path / "in" / name)
    unite(
        "predict",
        tiny_run,
        tmp_path / "in/a.png",
        "--out",
        tmp_path / "in/old",
        "--format",
        "overlay",
    )
    result = unite("predict", tiny_run, tmp_path / "in", "--out", tmp_path / "in")
    assert "Predicted 4 images" in result.stdout
    assert "Passed over 5 files that unite wrote" in result.stderr
    assert "only files that unite wrote" in refusal(
        "predict", tiny_run, tmp_path / "in/old", "--out", tmp_path
    )


@pytest.mark.parametrize("name", ["preview/a.png", "seg/a.png", "labelme/a.png"])
@pytest.mark.parametrize("linked", [False, True])
def test_it_never_writes_over_an_input(tiny_run, tmp_path, name, linked):
    photo, link = save_room(tmp_path / "x" / name), tmp_path / "link"
    before = photo.read_bytes()
    link.symlink_to(photo.parent)
    options = ["--out", tmp_path / "x", "--overwrite", "--format", "labelme"]
    assert "is an input" in refusal("predict", tiny_run, link if linked else photo.parent, *options)
    assert photo.read_bytes() == before


@given(
    st.sets(
        st.from_regex(r"([xy]/)?(a|A|é|e\u0301)(\.jpg|\.png){1,3}(-1)?", fullmatch=True), min_size=1
    )
)
@example({"a.jpg", "a.png", "a.jpg.png"})
def test_every_input_gets_its_own_name(names):
    found = name_predictions([Path("/in", name) for name in sorted(names)])
    assert len({unicodedata.normalize("NFC", name).casefold() for name in found}) == len(names)


def test_a_line_of_pixels_is_not_enlarged_without_end(tiny_run):
    model = load(tiny_run, settings={"INPUT_SHORT_SIDE": 64})
    assert model._trained.predictor.view(torch.zeros(1, 3, 1, 2000)).shape[2:] == (64, 2048)
    assert model.predict(np.zeros((1, 2000, 3), "B"))["seg"].shape == (1, 2000)


def test_overlays_confidence_and_small_files(tmp_path):
    root, run, out = write_folder(tmp_path / "set"), tmp_path / "run", tmp_path / "out"
    unite("train", CONST, "--out", run, "--batches", 2, *TINY, *sets(settings(root)))
    forms = [word for form in ("png", "overlay", "confidence") for word in ("--format", form)]
    unite("predict", run, root / "val/images", "--out", out, *forms)
    assert not list(out.rglob("*.npy"))
    model, photo = load(run), np.asarray(Image.open(root / "val/images/100.png"))
    expected = model.predict(photo, confidence=True)
    with torch.no_grad():
        logits = model._trained.predictor(torch.tensor(photo).permute(2, 0, 1)[None])["seg"][0]
    np.testing.assert_allclose(expected["seg_confidence"], softmax(logits.numpy(), 0).max(0), 1e-5)
    for name, values in (
        ("depth", 1000 * expected["depth"]),
        ("normal", 127.5 * (expected["normal"] + 1)),
        ("confidence/seg", 255 * expected["seg_confidence"]),
    ):
        np.testing.assert_allclose(Image.open(out / name / "100.png"), values, atol=0.51)
    assert {Image.open(path).size for path in out.glob("overlay/*/100.jpg")} == {(48, 40)}
    scores = figures(unite("score", CONST, out, *sets(settings(root)), "--json").stdout)
    assert scores == pytest.approx({key: metrics(run)[key] for key in scores}, abs=0.3)


def test_existing_files_need_overwrite(tiny_run, tmp_path):
    save_room(tmp_path / "img" / "0.png")
    label = save_room(tmp_path / "seg" / "0.png")
    before = label.read_bytes()
    assert "--overwrite" in refusal("predict", tiny_run, tmp_path / "img", "--out", tmp_path)
    assert label.read_bytes() == before
    unite("predict", tiny_run, tmp_path / "img", "--out", tmp_path, "--overwrite")
    assert Image.open(label).mode == "P"


def test_mistakes(tiny_run, tmp_path):
    out = ("--out", tmp_path / "out")
    assert "absent.jpg does not exist" in refusal(
        "predict", tiny_run, tmp_path / "absent.jpg", *out
    )
    assert "holds no image" in refusal("predict", tiny_run, tmp_path, *out)
    (tmp_path / "text.png").write_text("hello")
    assert "text.png cannot be read" in refusal("predict", tiny_run, tmp_path, *out)
