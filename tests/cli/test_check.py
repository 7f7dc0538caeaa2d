import json
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support.commands import CONST, TINY, sets, unite
from tests.support.datasets import (
    add_line,
    frame,
    save,
    settings,
    steps,
    write_folder,
    write_list_layout,
)


def check(root, *arguments, status=0, **more):
    options = sets(settings(root, *arguments, **more))
    return json.loads(unite("check", CONST, *options, "--json", status=status).stdout)


def test_coverage_and_class_shares(tmp_path):
    root = write_folder(tmp_path, [(40, 48)] * 17)  # enough for two workers
    (root / "train/depth/3.png").unlink()
    add_line(root / "class_names.txt", "<unicorn>")
    tasks = check(root)["splits"]["train"]["tasks"]
    assert [own["labelled_images"] for own in tasks.values()] == [17, 17, 16]
    shares = [own["valid_pixel_percent"] for own in tasks.values()]
    assert shares == pytest.approx([100 * 37 / 40, 100 * 46 / 48, 100 * 39 / 40 * 16 / 17])
    labels = np.stack([frame(index)["seg"][3:] for index in range(17)])
    assert tasks["seg"]["class_percent"]["wall"] == pytest.approx(100 * (labels == 1).mean())
    assert tasks["seg"]["absent_classes"] == ["<unicorn>"]


def test_every_problem_is_listed_once(tmp_path):
    root = write_list_layout(tmp_path)
    (root / "img/0.png").write_bytes(b"")
    save(root / "seg/0.png", np.full((40, 48), 40, np.uint8))
    save(root / "depth/1.png", np.ones((48, 40), np.uint16))
    (root / "seg/2.png").unlink()
    (root / "normal_mask/101.png").unlink()
    add_line(root / "list/testing_seg.txt", "img/7.png")
    expected = [
        "testing_seg.txt, line 4: expected IMAGE LABEL",
        "normal_mask/101.png does not exist",
        "seg/2.png does not exist",
        "img/0.png cannot be read",
        "seg/0.png holds the value 40",
        "depth/1.png is 48×40, but its image img/1.png is 40×48 once upright",
    ]
    problems = check(root, "nyud", status=2)["problems"]
    assert all(part in problem for part, problem in zip(expected, problems, strict=True))
    text = unite("check", CONST, *sets(settings(root, "nyud")), status=2).stdout
    assert all(f"Problem: {problem}" in text for problem in problems)


def test_likely_mistakes_are_warnings(tmp_path):
    root = write_folder(tmp_path / "set")
    for name in ("train/normal/1.png", "train/depth/2.png"):
        (root / name).unlink()
    save(root / "train/normal/1.npy", (frame(1)["normal"] + 1) * 127.5)
    save(root / "train/depth/2.npy", 1000 * frame(2)["depth"])
    save(root / "val/depth/100.png", steps(frame(100)["depth"], 10))
    save(root / "val/images/101.png", frame(0)["image"], compress_level=1)
    save(root / "val/images/102.png", 4 * frame(102)["image"][..., 0].astype(np.uint16))
    save(root / "val/depth/102.png", steps(frame(102)["depth"]) - 1)  # 0 wraps to 65535
    warnings = "\n".join(check(root)["warnings"])
    for cause, file in (
        ("uses little of its range", "val/images/102.png"),
        ("hold 65535", "val/depth/102.png"),
        ("far from unit length", "train/normal/1.npy"),
        ("median depth is over 100 m", "train/depth/2.npy"),
        ("median depth is under 0.3 m", "val/depth/100.png"),
        ("are not trained on", "train/images/0.png, which repeats val/images/101.png"),
    ):
        assert file in next(line for line in warnings.splitlines() if cause in line)
    options = ("--out", tmp_path / "run", "--batches", 1, *TINY, *sets(settings(root)))
    assert "In train/depth/2.npy, the median depth" in unite("train", CONST, *options).stderr


def test_a_hold_out_needs_no_validation_split(tmp_path):
    shutil.rmtree(write_folder(tmp_path) / "val")
    assert "1 of the 3 images are held out" in check(tmp_path)["warnings"][0]
    found = check(tmp_path, TRAIN__HOLDOUT=0.3)
    assert [split["images"] for split in found["splits"].values()] == [2, 1]
    for path in tmp_path.glob("train/images/*"):
        save(path, frame(0)["image"])
    assert "not copies of each other" in check(tmp_path, status=2)["problems"][0]


def test_the_sheet(tmp_path):
    unite("check", CONST, *TINY[2:], "--sheet", tmp_path / "new" / "sheet.png")
    sheet = Image.open(tmp_path / "new" / "sheet.png")
    assert (sheet.width // 192, sheet.height // (192 + 26)) == (3, 6)


def test_the_real_release(shared):
    root = shared / "data" / "nyuv2-release"
    found = check(root, "nyud")
    stored = np.stack([Image.open(path) for path in root.glob("normal_mask/*")])
    valid = (stored != 255).any(-1) & (stored != 127).any(-1)
    normal = found["splits"]["val"]["tasks"]["normal"]
    assert normal["valid_pixel_percent"] == pytest.approx(100 * valid.mean())
    (warning,) = (own for own in found["warnings"] if "These classes" not in own)
    assert "In 2 of 2 train frames the image is also in the validation set" in warning
