import json
import shutil

import numpy as np
import pytest

from tests.support.commands import CONST, TINY, figures, history, metrics, refusal, sets, unite
from tests.support.datasets import arrays, frame, save, settings, validation_set, write_folder
from unite.data.synthetic.rooms import CLASS_NAMES
from unite.utils.errors import UserError


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path / "set")


def train(root, *arguments, **more):
    options = sets(settings(root, *arguments, **more))
    return ("train", CONST, "--out", root.parent / "run", "--epochs", 1, *TINY, *options)


def test_images_labelled_for_only_some_tasks(root):
    for name in ("train/seg/0", "train/seg/1", "train/depth/0", "train/normal/0", "val/seg/101"):
        (root / f"{name}.png").unlink()
    shutil.rmtree(root / "val/depth")
    sample = arrays(validation_set(root).load(1))
    assert (sample["seg"] == 255).all()
    assert not sample["depth"].any()
    log = unite(*train(root), "--batch-size", 1).stderr
    assert "2 of 3 train images are unlabelled for seg" in log
    assert "3 of 3 val images are unlabelled for depth" in log
    details = json.loads((root.parent / "run/details.json").read_text())
    assert np.sum(details["seg"]["confusion"]) == 2 * 37 * 48
    assert metrics(root.parent / "run")["depth_rmse"] is None
    assert history(root.parent / "run")[0]["seg_loss"] > 0


def test_a_hold_out_must_leave_labels_on_both_sides(root):
    for name in ("0", "1"):
        (root / f"train/depth/{name}.png").unlink()
    assert "TRAIN.HOLDOUT leaves no depth label" in refusal(*train(root, TRAIN__HOLDOUT=0.3))


def test_stems_match_across_formats_subfolders_and_spellings_of_accents(root):
    save(root / "val/images/día 1/cafe\u0301.v2.TIFF", frame(7)["image"])
    save(root / "val/seg/día 1/caf\u00e9.v2.npy", frame(7)["seg"])
    (root / "val/images/loop").symlink_to(root / "val/images")
    samples = validation_set(root, tasks=["seg"])
    assert len(samples) == 4
    assert np.array_equal(samples.load(3)["seg"], frame(7)["seg"])


def test_labels_whose_stems_match_no_image(root):
    for path in list(root.glob("train/seg/*")):
        path.rename(path.with_stem(f"mask{path.stem}"))
    message = refusal(*train(root))
    assert "no seg label with an image's stem (train/seg/mask0.png matches none)" in message


def test_a_task_without_files_and_a_missing_split(root):
    shutil.rmtree(root / "train/depth")
    assert "drop depth from MTL.TASKS" in refusal(*train(root))
    shutil.rmtree(root / "train")
    assert "train/images is missing" in refusal(*train(root, tasks=["seg"]))


@pytest.mark.parametrize(
    ("name", "message"), [("100.jpg", "have one stem"), ("9.HEIC", "9.HEIC cannot be read")]
)
def test_no_photo_is_overlooked(root, name, message):
    (root / "val/images" / name).write_bytes(b"photo")
    with pytest.raises(UserError, match=message):
        validation_set(root)


def test_black_and_white_masks_need_a_value_map(root):
    (root / "class_names.txt").write_text("other\nwall\n")
    for path in root.glob("*/seg/*"):
        save(path, 255 * (frame(int(path.stem))["seg"] == 1).astype(np.uint8))
    assert "Set LABELS.VALUE_MAP to {255: 1}" in refusal(*train(root))
    assert "LABELS.VALUE_MAP" in refusal("check", CONST, *sets(settings(root)))
    assert "LABELS.VALUE_MAP" in refusal("score", CONST, root / "val", *sets(settings(root)))
    unite(*train(root, LABELS__VALUE_MAP="{255: 1}"))
    confusion = json.loads((root.parent / "run/details.json").read_text())["seg"]["confusion"]
    assert sum(confusion[1]) == sum((frame(i)["seg"] == 1).sum() for i in (100, 101, 102))
    assert np.sum(confusion) == 3 * 40 * 48


def test_every_encoding_setting_reaches_the_files(root):
    maps, colours = frame(100), np.arange(21, dtype=np.uint8).reshape(7, 3)
    for path in root.glob("val/*/10[12].png"):
        path.unlink()
    save(root / "val/seg/100.png", colours[maps["seg"] + 1])
    table = ["#000102", *colours[1:].tolist()]
    samples = validation_set(
        root,
        LABELS__COLORS=table,
        LABELS__OFFSET=1,
        LABELS__DEPTH_UNIT="cm",
        LABELS__NORMAL_X_CHANNEL=2,
    )
    assert np.array_equal(samples.load(0)["seg"], maps["seg"])
    np.testing.assert_allclose(samples.load(0)["depth"], 10 * maps["depth"], atol=0.006)
    assert samples.kinds["normal"].mirror_signs == [1, 1, -1]


def names(root, **more):
    found = json.loads(
        unite("check", CONST, *sets(settings(root, tasks=["seg"], **more)), "--json").stdout
    )
    return list(found["splits"]["val"]["tasks"]["seg"]["class_percent"])


def test_where_class_names_come_from(root):
    (root / "class_names.txt").write_bytes(("\ufeff" + " \r\n\r\n\t".join(CLASS_NAMES)).encode())
    assert names(root) == list(CLASS_NAMES)
    (root / "class_names.txt").unlink()
    assert names(root, CLASS_NAMES=list("abcdef")) == list("abcdef")
    assert names(root, MTL__N_OUTPUT_PER_TASK=[7])[-1] == "class 6"
    assert "classes are unknown" in refusal(*train(root))
    assert len(validation_set(root, tasks=["depth"])) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"floor, wall", "gives only one class"),
        (b"a\nb\na", "has 'a' 2 times"),
        ("\n".join(map(str, range(4097))).encode(), "gives too many classes"),
        ("a\nb".encode("utf-16"), "cannot be read as UTF-8"),
    ],
    ids=range(5),
)
def test_bad_class_names(root, content, message):
    (root / "class_names.txt").write_bytes(content)
    assert f"class_names.txt {message}" in refusal(*train(root))


def test_a_model_keeps_its_classes_and_needs_no_data(root):
    unite(*train(root))
    run, moved = root.parent / "run", root.rename(root.parent / "moved")
    unite("predict", run, moved / "val/images", "--out", root.parent / "out")
    (moved / "class_names.txt").write_text("\n".join(reversed(CLASS_NAMES)))
    evaluate = ("evaluate", run, "--set", f"DATASET_DIR={moved}")
    by_name, by_position = (
        figures(unite(*evaluate, *more, "--json").stdout)["mIoU"]
        for more in ([], ["--set", "CLASS_NAMES=[]"])
    )
    assert by_name != by_position == pytest.approx(metrics(run)["mIoU"], abs=0.01)


def test_a_label_that_was_added_is_a_change_of_the_data(root):
    label = (root / "train/seg/0.png").rename(root / "0.png")
    unite(*train(root))
    label.rename(root / "train/seg/0.png")
    assert "the training set was" in refusal(*train(root), "--resume")
