"""Labels that tell objects apart, from masks, shapes and maps."""

import json

import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image
from pycocotools.coco import COCO

from tests.support import exports, more_exports
from tests.support.datasets import add_line, save, settings, validation_set, write_cityscapes
from tests.support.exports import HEIGHT, WIDTH, outline, write_json
from tests.support.scenes import box, texture, write_map, write_shapes
from unite.building import splits
from unite.building.resolve import resolve
from unite.cli.tables import survey_lines
from unite.data.labels import ObjectMap
from unite.data.labels.object_map import of_classes, renumbered
from unite.data.layouts.folder import Folder
from unite.data.sources import source_at
from unite.data.splits.inventory import Inventory
from unite.data.synthetic.rooms import Rooms, render
from unite.settings.layers import Layer
from unite.utils.errors import UserError
from unite.utils.isolation import isolated

# Left, top, right and bottom. The first two touch, and the third object is in two pieces.
OBJECTS = [
    [(4, 4, 14, 16)],
    [(14, 4, 26, 16)],
    [(30, 4, 38, 12), (44, 4, 54, 14)],
    [(4, 20, 9, 26)],
]
ROAD, CROWD = (0, 36, 64, 48), (40, 20, 60, 30)


def painted(objects=OBJECTS):
    ids = np.zeros((HEIGHT, WIDTH), np.int32)
    for number, pieces in enumerate(objects, start=1):
        for left, top, right, bottom in pieces:
            ids[top:bottom, left:right] = number
    return ids


IDS = painted()


def assert_same_objects(ids, expected):
    """The numbers may differ, but count from 1 with no gap."""
    assert ids.dtype == np.int32
    assert np.array_equal(ids.clip(max=1), expected.clip(max=1))
    pairs = np.unique(np.stack([ids[ids > 0], expected[ids > 0]]), axis=1)
    assert pairs.shape[1] == len(set(pairs[1])) == len(set(pairs[0])) == ids.max().clip(0)


@isolated()
def objects(root, role="train", **options):
    frames = Folder(root, **options).open(role, ["instances"])
    assert [*frames.problems, *frames.missing] == []
    return [
        frames.read(i, {"instances": ObjectMap()}).labels["instances"] for i in range(len(frames))
    ]


def config(root, tasks=("instances",), **more):
    return resolve([Layer(settings(root, tasks=tasks, **more), "test")])


@isolated()
def survey(root, *tasks, **more):
    return splits.survey(config(root, *tasks, **more))


def photo(path, seed=0):
    return save(path, texture(HEIGHT, WIDTH, seed))


def with_palette(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.ravel(colours).tolist())
    return image


COLOURS = np.array([[0, 0, 0], [9, 200, 3], [9, 200, 4], [255, 0, 0], [70, 70, 70]], np.uint8)
ENCODINGS = {
    "8.png": np.array([0, 255, 1, 7, 9], np.uint8)[IDS],
    "16.png": np.array([0, 65535, 256, 512, 255], np.uint16)[IDS],
    "32.tif": np.array([0, 2**31 - 1, 2**31 - 2, 2**16, 2**24 + 1], np.uint32)[IDS],
    "float.tif": 1000 * IDS.astype(np.float32),
    "64.npy": 2**40 * IDS.astype(np.int64),
    "grey.png": IDS.astype(np.uint8)[..., None].repeat(3, 2),
    "colours.png": COLOURS[IDS],
    "transparent.png": np.dstack([COLOURS[IDS] + np.uint8(255), np.uint8(255) * (IDS > 0)]),
    "palette.png": with_palette(IDS, COLOURS),
    "shrunk.png": with_palette(4 - IDS, COLOURS[::-1]),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_encoding_gives_the_same_objects(tmp_path, name):
    (tifffile.imwrite if name.endswith(".tif") else save)(tmp_path / name, ENCODINGS[name])
    assert_same_objects(ObjectMap().read(source_at(tmp_path / name)), IDS)


def test_negative_numbers_nan_and_no_data_are_void_but_a_background_of_no_data_is_not(tmp_path):
    expected = np.where(IDS == 4, -1, IDS)
    save(tmp_path / "a.npy", np.where(IDS == 4, -7, IDS))
    tifffile.imwrite(tmp_path / "b.tif", np.where(IDS == 4, np.nan, IDS).astype(np.float32))
    write_map(tmp_path / "c.tif", IDS.astype(np.uint32), nodata=4)
    for name in ("a.npy", "b.tif", "c.tif"):
        assert_same_objects(ObjectMap().read(source_at(tmp_path / name)), expected)
    write_map(tmp_path / "d.tif", IDS.astype(np.uint16), nodata=0)
    assert_same_objects(ObjectMap().read(source_at(tmp_path / "d.tif")), IDS)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("a.npy", IDS / 2, "no object's number"),
        ("a.jpg", IDS.astype(np.uint8), "lossy"),
        ("a.png", 255 - COLOURS[IDS], "mostly white"),
        ("a.png", Image.fromarray(COLOURS[IDS]).rotate(9, Image.Resampling.BICUBIC), "smoothed"),
    ],
)
def test_a_mask_that_is_not_clear_is_refused(tmp_path, name, values, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        ObjectMap().read(source_at(save(tmp_path / name, values)))


@pytest.mark.parametrize("seed", range(8))
def test_renumbering_and_the_choice_of_classes_agree_with_a_loop(seed):
    rng = np.random.default_rng(seed)
    numbers = rng.integers(-1, 30, (9, 11)) * 1000 ** (seed % 3)
    assert_same_objects(ids := renumbered(numbers), numbers.clip(min=-1))
    classes = rng.choice([0, 1, 2, 255], ids.shape)
    expected = np.where((ids < 0) & (classes == 0), 0, ids)
    for number in range(1, ids.max() + 1):
        under = classes[ids == number].tolist()
        if under.count(0) > under.count(1) + under.count(2):
            expected[ids == number] = 0
    expected[(expected == 0) & np.isin(classes, (1, 2))] = -1
    assert_same_objects(of_classes(ids, classes, (1, 2), 255), expected)


def each_object(folder):
    for number in range(1, 5):
        save(folder / f"{number}.png", np.uint8(255) * (number == IDS))


def instances_folder(root, split, stem):
    photo(root / f"{split}/images/{stem}.png", ord(stem))
    save(root / f"{split}/instances/{stem}.png", IDS.astype(np.uint16))


def cellpose(root, split, stem):
    photo(root / f"{split}/{stem}.tif", ord(stem))
    save(root / f"{split}/{stem}_masks.tif", IDS.astype(np.uint16))


def cellpose_img(root, split, stem):
    photo(root / f"{split}/images/{stem}_img.png", ord(stem))
    save(root / f"{split}/images/{stem}_masks.png", IDS.astype(np.uint16))


def science_bowl(root, split, stem):
    photo(root / f"stage1_{split}/{stem}/images/{stem}.png", ord(stem))
    each_object(root / f"stage1_{split}/{stem}/masks")


def own_folders(root, split, stem):
    photo(root / f"{split}/images/{stem}.png", ord(stem))
    each_object(root / f"{split}/instances/{stem}")


def shared_own_folders(root, split, stem):
    photo(root / f"images/{split}/{stem}.png", ord(stem))
    each_object(root / f"instances/{stem}")


LAYOUTS = [instances_folder, cellpose, cellpose_img, science_bowl, own_folders, shared_own_folders]


def write_layout(root, write=instances_folder):
    for split, stem in (("train", "a"), ("train", "b"), ("val", "c")):
        write(root, split, stem)


@pytest.mark.parametrize("write", LAYOUTS, ids=lambda write: write.__name__)
def test_a_layout_of_masks_needs_no_setting_and_all_its_files_are_used(tmp_path, write):
    write_layout(tmp_path, write)
    for ids in objects(tmp_path):
        assert_same_objects(ids, IDS)
    with isolated():
        auto = resolve([Layer(settings(tmp_path) | {"MTL.TASKS": "auto"}, "test")])
    assert auto.MTL.TASKS == ["instances"]
    findings = survey(tmp_path)
    assert (findings.problems, findings.warnings, findings.account.unused) == ([], [], {})
    counts = {name: split["tasks"]["instances"] for name, split in findings.splits.items()}
    assert (counts["train"]["objects"], counts["val"]["objects"]) == (8, 4)
    assert counts["val"]["median_diameter"] == pytest.approx(
        np.median([2 * np.sqrt(area / np.pi) for area in (120, 144, 164, 30)])
    )
    assert "8 objects" in "\n".join(survey_lines(vars(findings) | {"files": None}))


@pytest.mark.parametrize("write", [cellpose, science_bowl], ids=lambda write: write.__name__)
def test_masks_that_come_with_a_list_of_classes_are_not_taken_for_objects(tmp_path, write):
    write_layout(tmp_path, write)
    add_line(tmp_path / "class_names.txt", "background\ncell")
    with isolated():
        assert not Folder(tmp_path).has_objects()


def test_cellposes_other_files_are_no_images_and_a_mask_with_no_image_is_reported(tmp_path):
    write_layout(tmp_path, cellpose)
    photo(tmp_path / "train/a_flows.tif")
    save(tmp_path / "train/a_cp_masks.png", np.zeros((HEIGHT, WIDTH), np.uint8))
    assert_same_objects(objects(tmp_path)[0], IDS)
    assert len(objects(tmp_path)) == 2
    (tmp_path / "train/b.tif").unlink()
    assert "b_masks.tif is a label that matches no image" in survey(tmp_path).problems[0]


def test_of_two_files_that_overlap_the_smaller_is_on_top_and_other_sizes_are_refused(tmp_path):
    own_folders(tmp_path, "train", "a")
    under = painted([[(0, 0, 60, 30)]])
    save(tmp_path / "train/instances/a/9.png", under > 0)
    assert_same_objects(objects(tmp_path)[0], np.where(IDS, IDS, 5 * under))
    save(tmp_path / "train/instances/a/9.png", under[1:] > 0)
    with pytest.raises(UserError, match=r"9\.png is 47×64"):
        objects(tmp_path)


def test_each_page_of_a_stack_has_its_objects(tmp_path):
    for folder, page in (("images", 50 * IDS.astype("B")), ("instances", IDS.astype(np.uint32))):
        (tmp_path / folder).mkdir()
        tifffile.imwrite(tmp_path / folder / "a.tif", [page, page[::-1]], photometric="minisblack")
    for ids, expected in zip(objects(tmp_path), (IDS, IDS[::-1]), strict=True):
        assert_same_objects(ids, expected)


SHAPE_WRITERS = [exports.coco_cvat, exports.labelme, exports.yolo, *more_exports.WRITERS]


@pytest.mark.parametrize("write", SHAPE_WRITERS, ids=lambda write: write.__name__)
def test_every_format_of_shapes_gives_objects(tmp_path, write):
    write(tmp_path)
    for number, ids in enumerate(objects(tmp_path)):
        assert_same_objects(ids, exports.mask(number).astype(int))


def coco_with_a_crowd(root):
    rows = [(1, pieces, 0) for pieces in OBJECTS] + [(2, [ROAD], 0), (1, [CROWD], 1)]
    annotations = [
        {"id": i, "image_id": 1, "category_id": category, "iscrowd": is_crowd}
        | {"segmentation": [outline(*piece) for piece in pieces]}
        for i, (category, pieces, is_crowd) in enumerate(rows)
    ]
    content = {
        "categories": [{"id": 1, "name": "car"}, {"id": 2, "name": "road"}],
        "images": [{"id": 1, "file_name": "a.png", "height": HEIGHT, "width": WIDTH}],
        "annotations": annotations,
    }
    photo(root / "val/a.png")
    write_json(root / "val/_annotations.coco.json", content)
    return root / "val/_annotations.coco.json", content


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_coco_gives_the_masks_of_pycocotools_and_a_crowd_counts_only_for_its_class(tmp_path):
    path, content = coco_with_a_crowd(tmp_path)
    reference, expected = COCO(path), np.zeros_like(IDS)
    for number, entry in enumerate(content["annotations"], start=1):
        expected[reference.annToMask(entry) > 0] = -1 if entry["iscrowd"] else number
        entry["id"] = 0  # as some converters write it
    path.write_text(json.dumps(content))
    assert_same_objects(objects(tmp_path, "val")[0], expected)
    more = {"TASKS__instances__CLASSES": ["car"]}
    for tasks in (["instances"], ["seg", "instances"]):
        sample = validation_set(tmp_path, tasks=tasks, **more).load(0)
        assert_same_objects(sample["instances"].numpy(), IDS - painted([[CROWD]]))
    assert (sample["seg"].numpy()[expected < 0] == 1).all()
    void = objects(tmp_path, "val", void_uncovered=True)[0]
    assert_same_objects(void, np.where(expected, expected, -1))
    with pytest.raises(UserError, match=r"TASKS\.instances\.CLASSES.*cars"):
        validation_set(tmp_path, tasks=["instances"], TASKS__instances__CLASSES=["cars"])


def test_a_new_crowd_changes_the_checksum_of_the_objects_and_not_that_of_the_classes(tmp_path):
    path, content = coco_with_a_crowd(tmp_path)

    @isolated()
    def checksums():
        return Inventory.of(Folder(tmp_path).open("val", ["seg", "instances"]), True).labels

    before = checksums()
    content["annotations"][0]["iscrowd"] = 1
    path.write_text(json.dumps(content))
    assert [name for name, sums in checksums().items() if sums != before[name]] == ["instances"]


def test_shapes_that_are_all_crowds_get_a_warning_and_give_nothing_to_learn(tmp_path):
    exports.coco_cvat(tmp_path)
    for path in tmp_path.glob("annotations/*.json"):
        path.write_text(path.read_text().replace('"category_id"', '"iscrowd": 1, "category_id"'))
    findings = survey(tmp_path)
    assert "4 of 4 shapes" in findings.warnings[0]
    assert "hold no object" in findings.problems[0]


# Each piece's class, group and box. A group joins only shapes of one class.
GROUPED = [
    ("car", g, p) for g, pieces in zip([None, None, 3], OBJECTS, strict=False) for p in pieces
]
GROUPED += [("dog", 3, OBJECTS[3][0])]


def test_labelme_joins_a_group_and_has_holes_and_void(tmp_path):
    more = [("_background_", None, (6, 6, 8, 8)), ("__ignore__", None, CROWD)]
    shapes = [
        {"label": name, "group_id": group, "shape_type": "rectangle"}
        | {"points": [[left, top], [right - 1, bottom - 1]]}
        for name, group, (left, top, right, bottom) in GROUPED + more
    ]
    photo(tmp_path / "a.png")
    write_json(tmp_path / "a.json", {"shapes": shapes, "imagePath": "a.png"})
    expected = IDS - painted([[CROWD], []]) - painted([[(6, 6, 8, 8)]])
    assert_same_objects(objects(tmp_path)[0], expected)


def test_cvat_joins_a_group(tmp_path):
    shapes = "".join(
        f'<polygon label="{name}" group_id="{group or 0}" points="{str(outline(*piece))[1:-1]}"/>'
        for name, group, piece in GROUPED
    )
    photo(tmp_path / "images/f0.png")
    document = more_exports.cvat_document(more_exports.cvat_image(0, "train", shapes))
    add_line(tmp_path / "annotations.xml", document)
    assert_same_objects(objects(tmp_path)[0], IDS)


def test_voc_and_cityscapes_give_objects_from_their_own_masks(tmp_path):
    crowd = painted([[CROWD]]) > 0
    expected = np.where(crowd, -1, IDS)
    exports.voc(tmp_path / "voc")
    exports.cvat_cityscapes(tmp_path / "cvat")
    with isolated():
        assert not any(Folder(tmp_path / name).has_objects() for name in ("voc", "cvat"))
    in_colours = np.where(crowd[..., None], np.uint8([224, 224, 192]), COLOURS[IDS])
    for number, values in enumerate([np.where(crowd, 255, IDS).astype("B"), in_colours]):
        save(tmp_path / f"voc/SegmentationObject/f{number}.png", values)
        ids = np.where(IDS, 2000 + IDS, crowd).astype(np.uint16)
        save(tmp_path / f"cvat/gtFine/train/f{number}_gtFine_instanceIds.png", ids)
    for ids in (*objects(tmp_path / "voc"), *objects(tmp_path / "cvat")):
        assert_same_objects(ids, expected)

    root = write_cityscapes(tmp_path / "cityscapes", [(HEIGHT, WIDTH)])
    ids = np.where(IDS, 25_999 + IDS, np.where(crowd, 26, 7)).astype(np.uint16)  # cars on a road
    save(root / "gtFine/val/ulm/ulm_000100_000019_gtFine_instanceIds.png", ids)
    sample = validation_set(root, "cityscapes", ["instances"]).load(0)
    assert_same_objects(sample["instances"].numpy(), expected)


def test_objects_take_their_classes_from_the_masks_beside_them(tmp_path):
    write_layout(tmp_path)
    classes = np.array([0, 1, 1, 1, 2], np.uint8)[IDS] + painted([[CROWD]]).astype(np.uint8)
    for split, stem in (("train", "a"), ("val", "c")):
        save(tmp_path / f"{split}/seg/{stem}.png", classes + 1)
    add_line(tmp_path / "class_names.txt", "background\ncar\nroad")
    more = {"LABELS__OFFSET": 1, "TASKS__instances__CLASSES": ["car"]}
    sample = validation_set(tmp_path, tasks=["seg", "instances"], **more).load(0)
    assert_same_objects(sample["instances"].numpy(), painted(OBJECTS[:3]) - painted([[CROWD]]))


def test_masks_of_classes_among_the_objects_are_refused(tmp_path):
    write_layout(tmp_path)
    squares = np.uint8(255) * np.outer(np.arange(HEIGHT) % 16 < 8, np.arange(WIDTH) % 16 < 8)
    for stem in "ab":
        save(tmp_path / f"train/instances/{stem}.png", squares)
    (problem,) = survey(tmp_path).problems
    assert "look like masks of classes" in problem
    assert "12 separate regions, and only one number" in problem
    assert "as if the label were of classes" in ObjectMap().doubt(renumbered(squares))
    assert ObjectMap().doubt(IDS) is None
    for stem in "ab":  # which may be objects in pieces
        save(tmp_path / f"train/instances/{stem}.png", np.array([0, 1, 2, 3, 1], np.uint8)[IDS])
    findings = survey(tmp_path)
    assert not findings.problems
    assert "5 separate regions, and only 3 numbers" in findings.warnings[0]
    for stem in "ab":
        save(tmp_path / f"train/instances/{stem}.png", 0 * squares)
    assert "hold no object" in survey(tmp_path).problems[0]


def test_an_object_with_a_file_of_its_own_may_have_any_number_of_pieces(tmp_path):
    write_layout(tmp_path, own_folders)
    stripes = (
        np.broadcast_to(np.arange(WIDTH) % 2 == 0, IDS.shape) & (np.arange(HEIGHT) > 40)[:, None]
    )
    for stem in "ab":
        save(tmp_path / f"train/instances/{stem}/stripes.png", stripes)
    assert survey(tmp_path).problems == []
    assert_same_objects(objects(tmp_path)[0], IDS + 5 * stripes)


def test_tiles_of_a_large_frame_keep_its_objects(tmp_path):
    write_layout(tmp_path)
    with isolated():
        cfg = config(tmp_path, TRAIN__TILES=True, TRAIN__OUTPUT_SIZE=[48, 32])
        tiles = splits.training_samples(cfg, seed=0).frames
        halves = [tiles.label(index, "instances", ObjectMap(), None) for index in (0, 1)]
    assert_same_objects(np.hstack(halves), IDS)


def test_objects_turn_with_a_photo_whose_labels_ignore_its_exif(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    save(tmp_path / "images/a.jpg", texture(HEIGHT, WIDTH), exif=exif)
    save(tmp_path / "instances/a.png", IDS.astype(np.uint16))
    assert_same_objects(objects(tmp_path, orientation="stored")[0], np.rot90(IDS, -1))


@pytest.mark.parametrize("folder", ["seg", "masks"])
def test_masks_of_objects_among_the_classes_get_a_message(tmp_path, folder):
    write_layout(tmp_path)
    for split in ("train", "val"):
        (tmp_path / split / "instances").rename(tmp_path / split / folder)
    with pytest.raises(UserError, match="looks like a mask of objects"):
        survey(tmp_path, ["seg"])
    add_line(tmp_path / "class_names.txt", "background\ncell")
    assert "looks like a mask of objects" in survey(tmp_path, ["seg"]).problems[0]
    save(tmp_path / f"val/{folder}/c.png", np.array([0, 128, 128, 64, 0], np.uint8)[IDS])
    assert "looks like" not in survey(tmp_path, ["seg"]).problems[0]


def test_features_on_a_map_are_objects(tmp_path):
    write_map(tmp_path / "scene.tif", texture(HEIGHT, WIDTH), step=1)
    features = [shapely.union_all([box(*piece) for piece in pieces]) for pieces in OBJECTS]
    write_shapes(tmp_path / "roofs.geojson", features)
    write_shapes(tmp_path / "aoi.geojson", [box(0, 0, 64, 32)])
    (ids,) = objects(tmp_path)
    assert_same_objects(ids[:32], IDS[:32])
    assert (ids[32:] == -1).all()


@pytest.mark.parametrize("with_classes", [False, True])
def test_a_raster_of_objects_is_warped_onto_its_scene(tmp_path, with_classes):
    write_map(tmp_path / "images/a.tif", texture(HEIGHT, WIDTH), step=1)
    finer = (70_000 * IDS).astype(np.uint32).repeat(2, 0).repeat(2, 1)
    write_map(tmp_path / "instances/a.tif", finer, step=0.5, nodata=0)
    if with_classes:
        write_map(tmp_path / "seg/a.tif", IDS.clip(max=1).astype("B"), step=1)
        add_line(tmp_path / "class_names.txt", "background\nroof")
    with isolated():
        auto = resolve([Layer(settings(tmp_path) | {"MTL.TASKS": "auto"}, "test")])
        assert ["seg" if with_classes else "instances"] == auto.MTL.TASKS
        frames = splits.training_as_labelled(config(tmp_path)).frames
        assert frames.has_blocks
        assert_same_objects(frames.label(0, "instances", ObjectMap(), None)[:HEIGHT], IDS)


def test_rooms_has_an_object_for_each_box_ball_and_column_in_view():
    n_objects = 0
    for index in range(6):
        maps = render(scene := Rooms("train", 6, (48, 64)).scene(index), (48, 64))
        ids, classes = maps["instances"], maps["seg"]
        assert np.array_equal(ids > 0, classes >= 3)
        assert len(np.unique(ids * 6 + classes * (ids > 0))) == ids.max() + 1  # one class each
        assert ids.max() <= len(scene.shapes) - 6
        n_objects += ids.max() - len(np.unique(classes[ids > 0]))
    assert n_objects > 0  # so some are of one class
