import json
import shutil
import tracemalloc

import numpy as np
import pytest
from scipy.io import savemat

from tests.support import datasets
from tests.support.commands import CONST, TINY, figures, metrics, sets, unite
from tests.support.datasets import arrays, frame, save, settings, validation_set
from unite.data.index import FileIndex
from unite.data.layouts.pascal_context import NORMAL_CLASSES
from unite.utils.errors import UserError

ALL = ("seg", "normal", "depth")
LAYOUTS = {  # the data set, its writer, its tasks and its class count
    "lists": ("nyud", datasets.write_list_layout, ALL, 40),
    "nyud_mt": ("nyud", datasets.write_nyud_mt, ALL, 40),
    "arrays": ("nyud", datasets.write_arrays, ALL, 13),
    "cityscapes": ("cityscapes", datasets.write_cityscapes, ("depth", "seg"), 19),
    "pascal_context": ("pascal_context", datasets.write_pascal_context, ("seg", "normal"), 21),
    "taskonomy": ("taskonomy", datasets.write_taskonomy, ALL, 17),
    "by_domain": ("taskonomy", datasets.write_taskonomy_by_domain, ("depth", "normal", "seg"), 17),
    "folder": ("folder", datasets.write_folder, ALL, 6),
}
MIXED = [(40, 48), (51, 37), (40, 48)]
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


@every_layout
def test_the_same_frames_decode_to_the_same_samples(layout, tmp_path):
    name, write, tasks, _ = LAYOUTS[layout]
    root = write(tmp_path / "café set", MIXED)
    for folder in [root, *(path for path in root.rglob("*") if path.is_dir())]:
        for litter in (".DS_Store", "._0.png", "Thumbs.db", "README.md"):
            (folder / litter).write_text("litter")
    for path in list(root.rglob("*[01]*.[pjn][np][gy]")):
        if "101" in path.name and layout not in ("lists", "arrays"):
            path.rename(path.with_suffix(path.suffix.upper()))
    samples = validation_set(f"{root}/", name, tasks, SKIP_BAD_FRAMES=False)
    assert len(samples) == 3
    # Each encoding's own rounding: JPEG; a byte of a normal; a step of depth or disparity.
    tolerances = {
        "image": 4 * (name == "pascal_context"),
        "seg": 0,
        "normal": 0.008,
        "depth": 0.001,
    }
    for index, size in enumerate(MIXED):
        expected, sample = frame(100 + index, size), arrays(samples.load(index))
        assert list(sample) == ["image", *tasks]
        for key, values in sample.items():
            assert values.dtype == expected[key].dtype
            np.testing.assert_allclose(values, 1.0 * expected[key], rtol=0, atol=tolerances[key])


@every_layout
def test_it_checks_trains_and_evaluates(layout, tmp_path):
    name, write, tasks, n_classes = LAYOUTS[layout]
    data, run = sets(settings(write(tmp_path / "set", MIXED), name, tasks)), tmp_path / "run"
    checked = json.loads(unite("check", CONST, *data, "--json").stdout)
    assert checked["problems"] == [own for own in checked["warnings"] if "absent" not in own] == []
    unite("train", CONST, "--out", run, "--epochs", 1, *TINY, *data)
    confusion = np.array(json.loads((run / "details.json").read_text())["seg"]["confusion"])
    assert (len(confusion), confusion.sum()) == (n_classes, 2 * 37 * 48 + 48 * 37)
    assert figures(unite("evaluate", run, "--json").stdout) == pytest.approx(metrics(run), abs=0.03)
    assert [key for key in metrics(run) if key.endswith("_loss")][1:] == [
        f"{t}_loss" for t in tasks
    ]


@every_layout
def test_a_missing_file_is_named_before_any_is_read(layout, tmp_path):
    name, write, tasks, _ = LAYOUTS[layout]
    root = write(tmp_path)
    folders = ("depth", "disparity", "depth_zbuffer", "normals_distill")
    (path,) = (p for p in root.rglob("*102*") if set(p.parts) & set(folders))
    path.unlink()
    path.symlink_to("nowhere")
    with pytest.raises(UserError, match=f"{path.name} does not exist. Restore it"):
        validation_set(root, name, tasks, TEST__LIMIT=1, SKIP_BAD_FRAMES=False)


@pytest.mark.parametrize("name", ["nyud", "cityscapes", "pascal_context", "taskonomy", "folder"])
def test_the_wrong_folder_is_named(name, tmp_path):
    with pytest.raises(UserError, match=str(tmp_path)):
        validation_set(tmp_path, name, ["seg"])


@pytest.mark.parametrize(("name", "task"), [("cityscapes", "normal"), ("pascal_context", "depth")])
def test_a_task_that_the_data_set_lacks(name, task):
    with pytest.raises(UserError, match=f"{name} has no {task} labels"):
        validation_set("", name, ["seg", task])


def test_an_encoding_is_not_silently_ignored(tmp_path):
    with pytest.raises(UserError, match=r"LABELS\.OFFSET is set, but this layout"):
        validation_set(datasets.write_nyud_mt(tmp_path), "nyud", LABELS__OFFSET=1)


def test_a_camera_without_its_baseline(tmp_path):
    next(datasets.write_cityscapes(tmp_path).glob("camera/val/*/*")).write_text("{}")
    with pytest.raises(UserError, match=r"camera\.json cannot be read as a camera"):
        validation_set(tmp_path, "cityscapes", ["depth"])


def test_pascals_classes_with_normals(shared):
    stated = (shared / "data" / "pascal_normal_classes.txt").read_text().split()
    assert list(NORMAL_CLASSES) == list(map(int, stated))


def test_taskonomys_mask_and_its_other_column(tmp_path):
    root = datasets.write_taskonomy(tmp_path, datasets.SIZES[:1])
    mask = np.tile(np.uint8([0, 255]), (40, 24))
    save(root / "noxapater/mask_valid/point_100_view_0_domain_depth_zbuffer.png", mask)
    shutil.move(root / "noxapater", root / "uvalda")
    sample = arrays(validation_set(root, "taskonomy", TASKONOMY__EVALUATE_ON="test").load(0))
    for task, invalid in (("seg", 255), ("normal", 0), ("depth", 0)):
        assert (sample[task][:, ::2] == invalid).all()
        np.testing.assert_allclose(sample[task][:, 1::2], frame(100)[task][:, 1::2], atol=0.008)


def test_taskonomys_split_file(tmp_path):
    root = datasets.write_taskonomy(tmp_path)
    text = '\ufeff"ID", Train, Val\r\n\r\n"noxapater", 0, 1\r\n,,\r\nwoodbine,0,1\r\n'
    (root / "mine.csv").write_bytes(text.encode())
    with pytest.raises(UserError, match=r"2 CSV files.*TASKONOMY\.SPLIT_FILE"):
        validation_set(root, "taskonomy")
    found = validation_set(root, "taskonomy", TASKONOMY__SPLIT_FILE="mine.csv").frames
    assert len(found) == 3
    assert "woodbine" in found.warnings[0]
    for text, message in (("id;train;val", "with commas"), ("id,train,val\n\na,0,yes", "line 3")):
        (root / "mine.csv").write_text(text)
        with pytest.raises(UserError, match=message):
            validation_set(root, "taskonomy", TASKONOMY__SPLIT_FILE="mine.csv")


def test_the_index_is_compact_and_gives_back_its_paths(tmp_path, monkeypatch):
    monkeypatch.setattr(FileIndex, "exists", lambda *_: True)

    def files(number):
        key = f"point_{number}_view_é"
        return key, f"b{number // 500}/rgb/{key}_rgb.png", {"seg": [f"s/{key}.png", "point_1.png"]}

    tracemalloc.start()
    index = FileIndex(tmp_path)
    for number in range(5000):
        index.add(*files(number))
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 80 * 5000  # the paths as strings would take over 300 bytes a frame
    assert all((index.image(n), index.labels(n)) == files(n)[1:] for n in range(5000))


def test_pascal_contexts_parts_saliency_and_edges(tmp_path):
    root, mask = datasets.write_pascal_context(tmp_path), np.zeros((3, 40, 48), np.uint8)
    mask[0, :10], mask[1, 8:20], mask[2, 30:, :5] = 1, 1, 1

    def struct(**fields):  # a MATLAB struct array, from a list of values for each field
        rows = list(zip(*fields.values(), strict=True))
        return np.array([rows], [(name, object) for name in fields])

    human = struct(part_name=["hair", "lhand"], mask=mask[:2])
    wheel = struct(part_name=["fwheel"], mask=mask[2:])
    (root / "human_parts").mkdir()
    for index, (classes, parts) in enumerate(
        [([2, 15], [wheel, human]), ([2], [wheel]), ([15], [np.zeros((0, 0))])]
    ):
        stem = f"2008_{100 + index:06d}"
        objects = struct(class_ind=classes, parts=parts)
        savemat(root / f"human_parts/{stem}.mat", {"anno": {"imname": stem, "objects": objects}})
        save(root / f"sal_distill/{stem}.png", 127 + mask[2])
    samples = validation_set(root, "pascal_context", ["parts", "saliency", "edge"])
    first, *others = (arrays(samples.load(index)) for index in range(3))
    assert first["parts"][:, 0].tolist() == [1] * 8 + [4] * 12 + [0] * 20
    assert all((sample["parts"] == 255).all() for sample in others)
    assert (first["saliency"] == mask[2]).all()
    assert (first["edge"] == np.isin(range(48), (1, 2))).all()  # between the sky and the wall
