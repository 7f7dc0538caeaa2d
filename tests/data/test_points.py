"""Single points as labels."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import unite
from tests.support import exports
from tests.support.commands import ROOT, SMALL_OWN_DATA
from tests.support.datasets import add_line, frame, save, settings, validation_set, write_folder
from unite.building import splits
from unite.building.resolve import resolve
from unite.data.frames import Frame
from unite.data.labels import ClassMap
from unite.data.points.masks import Cell, Footprint, paint, pixel_weights, spread
from unite.data.points.table import guarded_records, read_points
from unite.data.sampling.augment import Augmentation
from unite.data.synthetic.rooms import CLASS_NAMES
from unite.settings.layers import Layer
from unite.tasks import KINDS
from unite.tasks.losses import mean_losses, thinned
from unite.utils.errors import UserError
from unite.utils.isolation import isolated

VOID = np.array(255, np.uint8)
RECIPE = ROOT / "experiments/folder/dinov2.yaml"
CLEAN = "image,x,y,class\nval/images/100.png,10,20,café\nval/images/100.png,30.5,5,sofa\n"
CLEAN += "train/images/0.png,3,3,sofa\ntrain/images/1.png,9,9,\n"


def only_points(root, text=CLEAN, sizes=((40, 48),) * 3):
    write_folder(root, sizes)
    for split in ("train", "val"):
        shutil.rmtree(root / split / "seg")
    (root / "class_names.txt").unlink()
    (root / "points.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


@isolated()
def training_set(root, tasks=("seg",), **more):
    whole = {"TRAIN.OUTPUT_SIZE": [-1, -1], "TRAIN.RANDOM_SCALE": False, "TRAIN.VIEWS": 1}
    cfg = resolve([Layer(whole | settings(root, tasks=tasks, **more), "test")])
    return splits.training_samples(cfg, 0)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n") + ",,,\r\n",
        CLEAN.replace(",", ";").replace("30.5", "30,5"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", ").replace("image, x, y, class", "Image, X, Y, Class Name"),
        CLEAN.replace("val/images/", "").replace("café", '"cafe\u0301"'),
        CLEAN.replace("val/images/", "C:\\data\\val\\images\\").replace("3,sofa", "3,Sofa"),
        "note,label,y,x,image\nsure,café,20,10,100.png\n,sofa,5,30,100.png\n,sofa,3,3,0.png",
    ],
)
def test_the_file_as_programs_save_it(tmp_path, text):
    samples = validation_set(only_points(tmp_path, text), tasks=["seg"])
    expected = np.full((40, 48), 255)
    expected[18:23, 8:13], expected[3:8, 28:33] = 0, 1
    assert (samples.load(0)["seg"].numpy() == expected).all()
    with pytest.raises(UserError, match="only one class, sofa"):  # so the third row was read
        training_set(tmp_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0.png,left,3,sofa", "line 6: 'left' is no number"),
        ("0.png,nan,3,sofa", "line 6: 'nan' is no number"),
        ('0.png,3,3,"sofa', "line 6 has a quote that is not closed"),
        ('0.png,3,3,"sofa\n0.png,4,4,sofa"\n', "line 6 has a quote that is not closed"),
        ('0.png,"1,024",3,sofa', "line 6: '1,024' may be 1024 or about 1"),
        ("1.png,0.2,0.7,sofa", "line 6: x=0.2 and y=0.7 look like fractions"),
        ("0.png,3,3,sofa, red", "line 6 has too many cells"),
        ("7.png,3,3,sofa", "line 6: 7.png is no training or validation image"),
        (
            "0.png,3,45,sofa",
            "for train/images/0.png, has a point at x=3, y=45, but the image is 48",
        ),
        ("2.png,3,3,sofa", "line 6: 2.png may be train/images/2.png or val/images/2.png"),
        ("0.png,3,3,\udce9", "cannot be read as UTF-8"),
    ],
)
def test_a_bad_row_is_named(tmp_path, line, message):
    only_points(tmp_path, (CLEAN + line).encode(errors="surrogateescape"))
    shutil.copy(tmp_path / "val/images/100.png", tmp_path / "val/images/2.png")
    with pytest.raises(unite.UserError, match=f"points.csv.*{re.escape(message)}"):
        unite.check(RECIPE, settings={"DATASET_DIR": tmp_path})


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("a;1.024;3;b", "line 2: '1.024' may be"),
        ("a;1.024;3,5;b", "line 2: '1.024' may be"),
        ("a;1.024;3.5;b", 1.024),
        ("a;1,024;312,125;b", 1.024),
        ("a;0,5;0,5;b\na;7;7;b", 0.5),
        ('a;1;1;"b" ;', 1),
        ('a;1;1;b;"two\nlines"', 1),
        ('a;1;1;b;"open\na;2;2;b', "line 2 has a quote"),
    ],
)
def test_the_rest_of_the_file_settles_a_doubt(tmp_path, rows, expected):
    (path := tmp_path / "points.csv").write_text(f"image;x;y;class;note\n{rows}")
    if isinstance(expected, str):
        with pytest.raises(unite.UserError, match=expected):
            read_points(path)
    else:
        assert read_points(path).rows[0].point.x == expected


def test_names_stay_text_in_a_spreadsheet_and_read_back(tmp_path):
    risky, plain = ["=1+1", "-wall", "@a", "007", "1-2", "May 5", "TRUE"], ["sofa", "'s", "maybe"]
    rows = "".join(f"=a.png,3,3,{name}\n" for name in risky + plain)
    (tmp_path / "a.csv").write_text(f"image,x,y,class\n{rows}")
    records = guarded_records(read_points(tmp_path / "a.csv"))  # which `unite label` writes
    text = "".join(record.text for record in records)
    expected = [["'=a.png", "3", "3", name] for name in [f"'{name}" for name in risky] + plain]
    assert list(csv.reader(text.splitlines()))[1:] == expected
    (tmp_path / "b.csv").write_text(text)
    table = read_points(tmp_path / "b.csv")
    assert [(row.image, row.point.name) for row in table.rows] == [
        ("=a.png", name) for name in risky + plain
    ]
    assert tuple(guarded_records(table)) == table.records


def test_another_programs_file_is_left_alone(tmp_path, caplog):
    (write_folder(tmp_path) / "points.csv").write_text("x,y,z\n1,2,3\n")
    assert not unite.check(RECIPE, settings={"DATASET_DIR": tmp_path})["problems"]
    assert "first line must be image,x,y,class" in caplog.text


def test_points_lie_over_masks_and_add_classes(tmp_path):
    (write_folder(tmp_path) / "points.csv").write_text("image,x,y,class\n100.png,20,20,cat\n")
    expected = frame(100)["seg"]
    expected[18:23, 18:23] = len(CLASS_NAMES)
    assert (validation_set(tmp_path).load(0)["seg"].numpy() == expected).all()
    found = unite.check(RECIPE, settings={"DATASET_DIR": tmp_path})
    assert f"{tmp_path / 'points.csv'} adds these classes: cat." in found["warnings"]


def test_points_label_an_exports_other_images_and_labelmes_count_too(tmp_path):
    exports.labelme(tmp_path)
    for number in (7, 8):
        exports.photo(tmp_path / f"val/f{number}.png", number)
    content = exports.labelme_json(
        7, ("crate", [[10, 20]], "point"), ("pallet", [[30, 5]], "point")
    )
    content["shapes"] = content["shapes"][2:]
    (tmp_path / "val/f7.json").write_text(json.dumps(content))
    add_line(tmp_path / "points.csv", "image,x,y,class\nf8.png,10,20,crate\nf8.png,30,5,pallet")
    samples = validation_set(tmp_path, tasks=["seg"])
    drawn, listed = (samples.load(len(samples) - back)["seg"] for back in (2, 1))
    assert torch.equal(drawn, listed)
    assert (drawn[20, 10], drawn[5, 30], (drawn != 255).sum()) == (1, 2, 2 * 25)


@given(
    side=st.integers(40, 900),
    short_side=st.sampled_from([0, 33, 112]),
    stride=st.integers(1, 5),
    least=st.floats(0.3, 1),
    seed=st.integers(0, 999),
)
def test_no_resize_or_stride_loses_or_moves_a_point(side, short_side, stride, least, seed):
    rng, size = np.random.default_rng(seed), np.array([side, side * 4 // 3])
    place, footprint = rng.integers(size), Footprint(short_side, stride, least)
    mask = paint(np.full(size, VOID), [Cell(*place, 1)], footprint.side(size))
    whole = Frame(Image.new("RGB", tuple(size[::-1])), {"seg": mask})
    view = Augmentation(short_side=short_side, scale_range=(least, 1)).view(whole, rng, None, ())
    label = torch.from_numpy(view.decoded({"seg": ClassMap(2)})["seg"].copy())
    assert (thinned(label, stride) == 1).any()
    row, column = ((place + 0.5) / size * (view.rows.scaled, view.columns.scaled)).astype(int)
    assert label[row - view.rows.start, column - view.columns.start] == 1


def test_forty_points_count_as_one_frame_however_far_each_spread():
    sparse = np.full((200, 300), VOID)
    for n in range(40):
        sparse[n // 8 * 40 :][: 5 + n % 8 * 2, n % 8 * 37 : n % 8 * 37 + 10] = 0
    labels = np.stack([sparse, np.ones_like(sparse)])
    weights = torch.from_numpy(np.stack([pixel_weights(own, VOID) for own in labels]))
    output = torch.tensor([0.9, 0.1]).log()[None, :, None, None].expand(2, 2, 200, 300)
    given = {"seg": torch.from_numpy(labels), "seg weight": weights}
    loss = mean_losses({"seg": KINDS["seg"]("seg", "ab")}, {"seg": output}, given)
    assert loss.item() == pytest.approx(-np.log([0.9, 0.1]).mean(), rel=1e-5)


def test_a_class_balance_leaves_points_alike_and_still_weighs_a_whole_mask():
    sparse, whole = np.full((200, 300), VOID), np.zeros((200, 300), np.uint8)
    sparse[:30, :40], sparse[100:110, :10], whole[:20] = 0, 1, 1
    output = torch.tensor([0.9, 0.1]).log()[None, :, None, None].expand(1, 2, 200, 300)
    task = {"seg": KINDS["seg"]("seg", "ab", class_balance=0.5)}
    shares = np.array([0.9, 0.1])
    for mask, counts in ((sparse, [1, 1]), (whole, shares / np.sqrt(shares + 0.004))):
        given = {"seg": mask, "seg weight": pixel_weights(mask, VOID)}
        loss = mean_losses(
            task, {"seg": output}, {k: torch.tensor(v)[None] for k, v in given.items()}
        )
        assert loss.item() == pytest.approx(np.average(-np.log(shares), weights=counts), rel=1e-5)


@pytest.mark.parametrize("known", ["both", "normals", "depth"])
def test_a_point_spreads_to_a_crease_or_a_step_and_no_further(known):
    """A wall above row 100 and a floor below it. Left of column 130, the wall is nearer."""
    rows, columns = np.indices((200, 300))
    depth = np.minimum(np.where(columns < 130, 3.0, 4.0), 120 / (rows - 70.0).clip(min=1))
    normals = np.where((depth < 3)[..., None] | (rows > 100)[..., None], [0, 0, 1.0], [0, -1.0, 0])
    geometry = (None if known == "depth" else normals, None if known == "normals" else depth)
    mask = spread(np.full((200, 300), VOID), VOID, [Cell(85, 145, 3), Cell(85, 185, 4)], *geometry)
    wall = (rows <= 100) & ((columns >= 130) | (known == "normals"))
    truth = wall & (np.hypot(rows - 85, columns - 145) < 36) & (columns <= 165)
    assert not (mask == 3)[~truth].any()
    assert (mask == 3)[truth].mean() > 0.8


def test_only_training_spreads_and_needs_no_second_task(tmp_path):
    text = "image,x,y,class\n0.png,22,40,a\n0.png,60,85,b\n100.png,60,10,a\n"
    only_points(tmp_path, text, [(97, 129)])
    areas = [
        int((samples.load(0)["seg"] == 0).sum())
        for samples in (
            training_set(tmp_path),
            training_set(tmp_path, LABELS__SPREAD_POINTS=False),
            validation_set(tmp_path, LOSS__STRIDE=9),
        )
    ]
    assert areas[0] > 200
    assert areas[1:] == [25, 25]


@pytest.mark.parametrize("recipe", ["cpu", "dinov2", "realtime", "tiles"])
@pytest.mark.slow("cpu", "realtime")
def test_every_recipe_learns_from_points_alone(tmp_path, recipe):
    rng, lines = np.random.default_rng(0), ["image,x,y,class"]
    for number in range(16):
        blue = np.arange(64) >= (start := rng.integers(20, 44))
        blue = blue[::-1] if number % 2 else blue
        save(
            tmp_path / f"data/images/{number}.png",
            np.tile(200 * np.eye(3, dtype="B")[2 * blue], (48, 1, 1)),
        )
        lines += [f"{number}.png,{x},{start},{'blue' if blue[x] else 'red'}" for x in (8, 55)]
    add_line(tmp_path / "data/points.csv", "\n".join(lines))
    own = SMALL_OWN_DATA | {"DATASET_DIR": tmp_path / "data", "BASE_LR": 0.01}
    own |= {"INPUT_SHORT_SIDE": 0, "TRAIN.OUTPUT_SIZE": [40, 40]} if recipe == "tiles" else {}
    path = ROOT / f"experiments/folder/{recipe}.yaml"
    run = unite.train(path, tmp_path / "run", settings=own, batches=20, batch_size=4)
    assert run.metrics["mIoU"] > 90
    assert unite.load(run).class_names == ["red", "blue"]


def test_all_tasks_hold_out_the_same_images(tmp_path):
    rows = "".join(f"{n}.png,5,5,{'ab'[n % 4 // 2]}\n" for n in range(0, 12, 2))
    only_points(tmp_path, f"image,x,y,class\n{rows}", [(40, 48)] * 12)
    own = (validation_set(tmp_path, tasks=t, TRAIN__HOLDOUT=0.5) for t in (["seg"], ["depth"]))
    assert len({tuple(map(samples.frames.name, range(len(samples)))) for samples in own}) == 1


@pytest.mark.parametrize("write", [exports.coco_roboflow, exports.yolo, exports.voc])
def test_images_that_an_export_lacks_have_a_folder(tmp_path, write):
    write(tmp_path)
    exports.photo(tmp_path / "unlabelled/new.png", 7)
    before = len(training_set(tmp_path))
    add_line(tmp_path / "points.csv", "image,x,y,class\nnew.png,10,20,pallet")
    label = training_set(tmp_path).load(before)["seg"]
    assert (label[20, 10], (label != 255).sum()) == (2, 25)


def test_only_the_tiles_with_a_point_train(tmp_path):
    only_points(tmp_path, "image,x,y,class\n0.png,9,9,a\n0.png,150,70,b", [(80, 160)])
    own = {"TRAIN__TILES": True, "TRAIN__OUTPUT_SIZE": [40, 40], "LABELS__SPREAD_POINTS": False}
    tiles = training_set(tmp_path, **own).frames
    assert [tiles.name(i).partition(" at ")[2] for i in range(len(tiles))] == ["0, 0", "40, 120"]


def test_check_tells_what_would_stop_training_later(tmp_path):
    given = {"DATASET_DIR": only_points(tmp_path), "MTL.TASKS": ["seg"]}
    with pytest.raises(unite.UserError, match="'sofa', which CLASS_NAMES lacks"):
        unite.check(RECIPE, settings=given | {"CLASS_NAMES": ["café", "bed"]})
    save(tmp_path / "train/depth/0.png", np.ones((9, 9), np.uint16))
    with pytest.raises(unite.UserError, match=r"depth/0\.png is 9×9.*SPREAD_POINTS is false"):
        unite.check(RECIPE, settings=given)
