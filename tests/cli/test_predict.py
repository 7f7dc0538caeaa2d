import json

import numpy as np
import pytest
from PIL import Image

from data.rooms import Rooms
from tests.support.commands import ROOT, TINY_SETTINGS, metrics, refusal, sets, unite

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

    score = unite("score", ROOT / "const.yaml", tmp_path / "out", *sets(TINY_SETTINGS), "--json")
    expected = {k: v for k, v in metrics(tiny_run).items() if not k.endswith("_loss")}
    assert json.loads(score.stdout) == pytest.approx(expected, abs=0.02)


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
