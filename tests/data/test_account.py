"""Every file of a data set is either used, or listed with the reason."""

import json
import re
from contextlib import suppress

import numpy as np
import pytest
import tifffile

import unite
from tests.support import exports, more_exports
from tests.support.commands import ROOT, SMALL_OWN_DATA, refusal, sets
from tests.support.commands import unite as command
from tests.support.datasets import add_line, save

RECIPE = ROOT / "experiments/folder/cpu.yaml"
WRITERS = [*exports.WRITERS, *more_exports.WRITERS]
NOISE = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
STRAYS = {
    "stray.jpg": lambda path: save(path, NOISE),
    "stray.png": lambda path: save(path, exports.mask(0)),
    "stray.npy": lambda path: np.save(path, exports.mask(0)),
    "stray.json": lambda path: exports.write_json(path, exports.labelme_json(9)),
    "stray.txt": lambda path: add_line(path, "0 0.1 0.1 0.5 0.1 0.5 0.5"),
    "stray.xml": lambda path: add_line(path, "<annotation/>"),
    "stray.csv": lambda path: add_line(path, "a,b"),
    "stray.mp4": lambda path: path.write_bytes(b"video"),
    "stray.docx": lambda path: path.write_bytes(b"notes"),
}


def findings_of(root):
    try:
        return unite.check(RECIPE, settings={"DATASET_DIR": root})
    except unite.UserError as error:
        return error.result or {"files": None, "problems": [str(error)], "splits": {}}


def n_images(findings):
    return sum(split["images"] for split in findings["splits"].values())


@pytest.mark.parametrize("write", WRITERS, ids=lambda write: write.__name__)
def test_a_stray_file_of_each_sort_is_listed_or_refused_or_becomes_a_frame(write, tmp_path):
    write(tmp_path)
    clean = findings_of(tmp_path)
    paths = sorted(tmp_path.rglob("*"))
    unused = [name for names in clean["files"]["unused"].values() for name in names]
    assert clean["files"]["n_used"] + len(unused) == sum(path.is_file() for path in paths)
    assert [name for name in unused if not re.search("test|captions|_color", name)] == []
    folders = [tmp_path, tmp_path / "elsewhere", *(path for path in paths if path.is_dir())]
    rng = np.random.default_rng(WRITERS.index(write))
    for name, add in STRAYS.items():
        path = folders[rng.integers(len(folders))] / name
        path.parent.mkdir(exist_ok=True)
        add(path)
        findings = findings_of(tmp_path)
        listed = json.dumps([findings["files"], findings["problems"]])
        assert name in listed or n_images(findings) == n_images(clean) + 1, path
        path.unlink()
        with suppress(OSError):
            (tmp_path / "elsewhere").rmdir()


def test_check_prints_the_account_and_train_a_line_of_it(tmp_path):
    exports.coco_cvat(root := tmp_path / "data")
    for number in range(7):
        save(root / f"old/{number}.jpg", NOISE)
    printed = command("check", RECIPE, *sets({"DATASET_DIR": root})).stdout
    assert "Files: 6 used, 7 not used" in printed
    assert "old/4.jpg\n    and 2 more" in printed
    settings = SMALL_OWN_DATA | {"DATASET_DIR": root}
    run = unite.train(RECIPE, tmp_path / "run", settings=settings, batches=1, batch_size=2)
    assert "6 of 13 files are used" in (run.path / "train.log").read_text()


def write_stacks(root, n_label_pages=4):
    rng = np.random.default_rng(0)
    for name in ("train/a", "train/b", "val/c"):
        split, stem = name.split("/")
        pages = rng.integers(256, size=(4, 48, 64), dtype=np.uint8)
        masks = np.stack([np.full((48, 64), page % 3, np.uint8) for page in range(n_label_pages)])
        for folder, values in (("images", pages), ("seg", masks)):
            (root / split / folder).mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(
                root / split / folder / f"{stem}.tif", values, photometric="minisblack"
            )
    add_line(root / "class_names.txt", "\n".join(exports.NAMES))


def test_each_page_of_a_stack_is_a_frame_with_its_own_label(tmp_path):
    write_stacks(tmp_path)
    training = findings_of(tmp_path)["splits"]["train"]
    assert training["images"] == 8
    assert list(training["tasks"]["seg"]["class_percent"].values()) == [50, 25, 25]


def test_a_stack_of_labels_of_another_length_is_refused(tmp_path):
    write_stacks(tmp_path, n_label_pages=3)
    assert any("a.tif" in problem for problem in findings_of(tmp_path)["problems"])


def test_a_folder_of_no_format_is_described(tmp_path):
    save(tmp_path / "photos/a.jpg", NOISE)
    add_line(tmp_path / "notes.docx", "notes")
    arguments = (
        "train",
        RECIPE,
        "--out",
        tmp_path.with_name("run"),
        *sets({"DATASET_DIR": tmp_path}),
    )
    assert "photos" in refusal(*arguments)
    add_line(tmp_path / "masks.csv", "ImageId,EncodedPixels\na.jpg,1 5")
    assert "masks.csv holds run lengths" in refusal(*arguments)
