"""CVAT's XML, Label Studio's JSON, VIA, Supervisely, and the limits on drawn shapes."""

import json
import math
import tracemalloc

import numpy as np
import pytest
from pycocotools import mask as coco

import unite
from tests.support import exports
from tests.support import more_exports as more
from tests.support.commands import ROOT
from tests.support.exports import HEIGHT, NAMES, WIDTH, mask, photo
from unite.data.formats import painting, recognise
from unite.data.index import FileIndex
from unite.data.labels import ClassMap
from unite.data.sources import source_at

RECIPE = ROOT / "experiments/folder/cpu.yaml"
SIZE = HEIGHT, WIDTH
Y, X = np.mgrid[:HEIGHT, :WIDTH] + 0.5
every_export = pytest.mark.parametrize("write", more.WRITERS, ids=lambda write: write.__name__)


def validation(root):
    """Return the validation masks by key, and the index with the warnings."""
    reader, index = recognise(root), FileIndex(root)
    kind = ClassMap(len(reader.class_names))
    entries = reader.entries(reader.splits_for("val")[0], index)
    masks = {
        key: reader.mask(image, source_at(root / label), kind, SIZE, False)
        for image, key, label in entries
        if label
    }
    return masks, index


def assert_warnings(index, *phrases):
    assert len(index.warnings) == len(phrases), index.warnings
    for phrase in phrases:
        assert any(phrase in warning for warning in index.warnings), (phrase, index.warnings)


def distance(form, x, y, across, down, degrees):
    """Return how far each pixel is from a turned shape's centre, where its edge is at 1."""
    turned = (X - x + 1j * (Y - y)) * np.exp(-1j * math.radians(degrees))
    offsets = np.abs([turned.real / across, turned.imag / down])
    return offsets.max(0) if form == "box" else np.hypot(*offsets)


def assert_fills(drawn, distances):
    assert drawn[distances < 0.93].all()
    assert not drawn[distances > 1.07].any()


def write_cvat(root, *images):
    for number in range(len(images)):
        photo(root / f"images/f{number}.png", number)
    text = "".join(more.cvat_image(n, "Validation", shapes) for n, shapes in enumerate(images))
    (root / "annotations.xml").write_text(more.cvat_document(text))


def write_tasks(root, *tasks):
    exports.write_json(root / "val/project-1-at-2024.json", tasks)


TRIANGLE = more.label_studio_result("polygon", "crate", points=[[0, 0], [50, 0], [0, 50]])


@every_export
def test_it_gives_the_exact_masks_and_reads_every_file(tmp_path, write):
    write(root := tmp_path / "export")
    for path in [*root.rglob("*.json"), *root.rglob("*.xml")]:
        path.write_text("\ufeff" + path.read_text())
    reader = recognise(tmp_path)
    assert (reader.root, reader.class_names) == (root, NAMES)
    assert more.WRITERS[write] in reader.title
    masks, index = validation(root)
    np.testing.assert_equal(masks, {"f2": mask(2), "f3": mask(3)})
    entries = [entry for split in reader.splits for entry in reader.entries(split, index)]
    assert (index.warnings, index.problems) == ([], [])
    used = {*reader.description_files(), *(n for e in entries for n in (e.image, e.label))}
    files = {path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()}
    assert used - {"class_names.txt"} == files


@every_export
def test_a_missing_image_and_a_cut_file_are_named(tmp_path, write):
    write(missing := tmp_path / "missing")
    next(missing.rglob("f1.png")).unlink()
    with pytest.raises(unite.UserError, match=r"f1\.png does not exist"):
        unite.check(RECIPE, settings={"DATASET_DIR": missing})
    write(cut := tmp_path / "cut")
    path = max([*cut.rglob("*.json"), *cut.rglob("*.xml")])
    path.write_text(path.read_text()[:-9])
    with pytest.raises(unite.UserError, match=f"{path.name} cannot be read as"):
        recognise(cut)


@pytest.mark.parametrize("case", ["cvat-xml", "via", "supervisely", "labelme-rotation"])
def test_the_reference_cases(shared, case):
    folder = shared / "data/more-cases" / case
    scores = unite.score(RECIPE, folder / "answer", settings={"DATASET_DIR": folder / "data"})
    assert min(scores["class_iou"]["seg"].values()) >= 90


def test_each_of_cvats_shapes(tmp_path):
    small = '<polygon label="crate" points="10,10;20,10;20,20;10,20" z_order="0"/>'
    write_cvat(
        tmp_path,
        '<box label="crate" xtl="12" ytl="16" xbr="52" ybr="32" rotation="30"/>',
        '<ellipse label="crate" cx="30" cy="24" rx="22" ry="10" rotation="30"/>',
        '<mask label="crate" rle="1, 3, 2" left="62" top="5" width="3" height="2"/>',
        '<polyline label="crate" points="5,20;50,20"/>',
        f'<polygon label="pallet" points="0,0;40,0;40,40;0,40" z_order="1"/>{small}',
        '<tag label="crate"/><points label="crate" points="1,1"/><polygon label="a" points="1,1"/>',
    )
    masks, index = validation(tmp_path)
    assert_fills(masks["f0"], distance("box", 32, 24, 20, 8, 30))
    assert_fills(masks["f1"], distance("ellipse", 30, 24, 22, 10, 30))
    assert np.argwhere(masks["f2"]).tolist() == [[5, 63], [6, 62]]
    assert (masks["f3"][:, 30].sum(), masks["f3"][20].sum()) == (10, 46)
    assert (masks["f4"] == 2 * ((X < 40) & (Y < 40))).all()
    unused = ("are tags", "are points", "too few points")
    assert_warnings(index, "only boxes", "are lines", "1 of 6 images", *unused)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<image ", '<track id="0"/><image ', "video tracks.*CVAT for images"),
        ("<annotations>", '<!DOCTYPE a [<!ENTITY b "c">]><annotations>', "has a DOCTYPE"),
        ('rle="0, ', 'rle="1, ', "crate of .*f2.png.*do not add up"),
        (f'width="{WIDTH}"', 'width="65"', "says that .*f2.png is 48×65"),
    ],
)
def test_cvats_refusals(tmp_path, old, new, message):
    more.cvat_xml(tmp_path)
    path = tmp_path / "annotations.xml"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(unite.UserError, match=rf"annotations\.xml.*{message}"):
        validation(tmp_path)


def test_each_of_label_studios_shapes(tmp_path):
    alpha = np.random.default_rng(0).choice(np.uint8([0, 40, 200]), SIZE)
    apart = [
        {**TRIANGLE, "id": "a", "type": "polygon"},
        {**TRIANGLE, "id": "a", "type": "labels", "value": {"labels": ["pallet"]}},
    ]
    result = more.label_studio_result
    drawn = [
        [result("rectangle", "crate", x=25, y=12.5, width=50, height=37.5, rotation=30)],
        [result("ellipse", "crate", x=50, y=50, radiusX=37.5, radiusY=25, rotation=30)],
        [result("brush", "crate", rle=more.brush(alpha))],
        apart,
        [result("keypoint", "crate", x=1, y=1)],
    ]
    for number in range(len(drawn)):
        photo(tmp_path / f"val/f{number}.png", number)
    write_tasks(tmp_path, *(more.label_studio_task(f"f{n}.png", *r) for n, r in enumerate(drawn)))
    masks, index = validation(tmp_path)
    centre = 16 + 6j + (16 + 9j) * np.exp(1j * math.pi / 6)  # it turns about its first corner
    assert_fills(masks["f0"], distance("box", centre.real, centre.imag, 16, 9, 30))
    assert_fills(masks["f1"], distance("ellipse", 32, 24, 24, 12, 30))
    assert (masks["f2"] == (alpha == 200)).all()
    assert masks["f3"][0, 0] == 2
    assert_warnings(index, "only boxes", "type keypointlabels", "1 of 5 images")


@pytest.mark.parametrize(
    ("url", "file"),
    [
        ("/data/upload/3/0a1b2c3d-my_photo.png", "val/my photo.png"),
        ("/data/upload/3/0a1b2c3d-a.png", "val/images/0a1b2c3d-a.png"),
        ("a.png", "images/0a1b2c3d-a.png"),
        ("/data/local-files/?d=set%5Cday%202%5Ccaf%C3%A9.png", "images/day 2/café.png"),
        ("s3://bucket/set/A.PNG?signature=1/2", "val/a.png"),
    ],
)
def test_label_studios_urls_are_matched_to_files(tmp_path, url, file):
    photo(tmp_path / file, 0)
    write_tasks(tmp_path, more.label_studio_task(url, TRIANGLE))
    assert [entry.image for entry in recognise(tmp_path).entries("val", FileIndex(tmp_path))] == [
        file
    ]


def test_two_uploads_of_one_name_do_not_share_an_image(tmp_path):
    photo(tmp_path / "val/a.png", 0)
    write_tasks(tmp_path, *(more.label_studio_task(f"{c * 8}-a.png", TRIANGLE) for c in "12"))
    assert "both fit val/a.png" in validation(tmp_path)[1].problems[0]


def test_label_studios_newest_submitted_annotation_is_used(tmp_path):
    for name in "ab":
        photo(tmp_path / f"val/{name}.png", 0)
    annotations = [
        {"result": [TRIANGLE], "updated_at": "2024-02"},
        {"result": [], "updated_at": "2024-01"},
        {"result": [], "updated_at": "2024-03", "was_cancelled": True},
    ]
    write_tasks(
        tmp_path,
        {"data": {"photo": "a.png"}, "annotations": annotations},
        {"data": {"photo": "b.png"}, "annotations": [], "predictions": [{"result": [TRIANGLE]}]},
    )
    masks, index = validation(tmp_path)
    assert (list(masks), masks["a"][0, 0]) == (["a"], 1)
    assert_warnings(index, "skipped", "other versions", "predictions")


def test_label_studios_json_min_is_refused_by_name(tmp_path):
    write_tasks(tmp_path, {"image": "a.png", "label": [{"original_width": WIDTH}]})
    with pytest.raises(unite.UserError, match="JSON-MIN"):
        recognise(tmp_path)


def test_each_of_vias_shapes_in_a_project_and_a_second_file(tmp_path):
    crate, region = {"Type": {"crate": True, "pallet": False}, "name": "mine"}, more.via_region
    x, y = [4, 30, 30, 4, 4], [4, 4, 30, 30, 6]
    drawn = [
        [region(crate, "ellipse", cx=30, cy=24, rx=22, ry=10, theta=math.pi / 6)],
        [region(crate, "circle", cx=30, cy=24, r=15)],
        [region(crate, "rect", x=4, y=4, width=26, height=26)],
        {"0": region(crate, "polyline", all_points_x=x, all_points_y=y)},
        [region(crate, "point", cx=1, cy=1), more.via_polygon({"Type": {}}, (1, 1, 9, 9))],
    ]
    images = {}
    for number, regions in enumerate(drawn):
        photo(tmp_path / f"val/f{number}.png", number)
        images |= more.via_image(number, regions)
    exports.write_json(tmp_path / "val/more.json", dict([images.popitem()]))
    exports.write_json(tmp_path / "val/p.json", {"_via_settings": {}, "_via_img_metadata": images})
    masks, index = validation(tmp_path)
    assert_fills(masks["f0"], distance("ellipse", 30, 24, 22, 10, 30))
    assert_fills(masks["f1"], distance("ellipse", 30, 24, 15, 15, 0))
    np.testing.assert_equal(
        [masks["f2"], masks["f3"]], 2 * [distance("box", 17, 17, 13, 13, 0) < 1]
    )
    assert_warnings(index, "only boxes", "Type is taken", "type point", "no class")
    np.testing.assert_equal(masks["f4"], 255 * (distance("box", 5, 5, 4, 4, 0) < 1))


def test_vias_regions_with_no_attribute_are_one_class(tmp_path):
    exports.write_json(tmp_path / "a.json", more.via_image(0, [more.via_polygon({}, (1, 1, 9, 9))]))
    assert recognise(tmp_path).class_names == ("background", "object")


def test_each_of_superviselys_shapes(tmp_path):
    more.supervisely(tmp_path)
    outer, hole = (more.corners(box).tolist() for box in ((10, 10, 39, 39), (20, 20, 29, 29)))
    content = more.supervisely_json(
        more.supervisely_shape("crate", "rectangle", [[5, 22], [24, 25]]),
        more.supervisely_shape("pallet", "polygon", outer, hole),
        more.supervisely_bitmap("crate", 60, 2, np.eye(3, 6, 1)),
        more.supervisely_shape("crate", "point", [[1, 1]]),
    )
    (tmp_path / "val/ann/f2.png.json").write_text(json.dumps(content))
    (tmp_path / "val/ann/f3.png.json").rename(tmp_path / "val/ann/f3.json")
    expected = np.zeros(SIZE, int)
    expected[10:40, 10:40], expected[20:30, 20:30] = 2, 0
    expected[22:26, 5:10] = expected[22:26, 20:25] = expected[[2, 3, 4], [61, 62, 63]] = 1
    masks, index = validation(tmp_path)
    np.testing.assert_equal(masks, {"f2": expected, "f3": mask(3)})
    assert_warnings(index, "only boxes", "type point")


@pytest.mark.parametrize("direction", [1, -1])
def test_x_anylabelings_rotation_covers_the_pixels_inside(tmp_path, direction):
    exports.labelme(tmp_path)
    corners = 50 + 24j + np.array([-20 - 8j, 20 - 8j, 20 + 8j, -20 + 8j]) * np.exp(1j * math.pi / 6)
    points = [[corner.real, corner.imag] for corner in corners[::direction]]
    content = {"shapes": [{"label": "crate", "points": points, "shape_type": "rotation"}]}
    (tmp_path / "val/f2.json").write_text(json.dumps(content))
    assert (validation(tmp_path)[0]["f2"] == (distance("box", 50, 24, 20, 8, 30) < 1)).all()


def test_a_huge_polygon_is_refused(tmp_path):
    with pytest.raises(ValueError, match="1,000,000 points"):
        painting.from_polygons([[0, 0, 9, 9] * 500_000], SIZE)
    with pytest.raises(ValueError, match="outline is over"):
        painting.from_polygons([[0, 0, 3999, 2999] * 500], (3000, 4000))
    exports.labelme(tmp_path)
    content = exports.labelme_json(2, ("crate", [[1, 1]] * (painting.MAX_POINTS + 1), "polygon"))
    (tmp_path / "val/f2.json").write_text(json.dumps(content))
    with pytest.raises(unite.UserError, match=r"f2\.json.*shape 3.*100,001 points"):
        validation(tmp_path)


@pytest.mark.parametrize("share", [0, 0.001, 0.02, 0.5, 1])
def test_run_lengths_decode_to_what_pycocotools_encoded(share):
    pixels = np.random.default_rng(0).random(SIZE) < share
    counts = coco.encode(np.asfortranarray(pixels, np.uint8))["counts"].decode()
    patch = painting.from_run_lengths({"size": SIZE, "counts": counts}, SIZE)
    patch.paint(drawn := np.zeros(SIZE, bool), True)
    assert (drawn == pixels).all()
    assert patch.area == pixels.sum()


def test_many_masks_take_less_memory_than_one_decoded_mask():
    size = 1000, 1000
    tracemalloc.start()
    try:
        runs = ({"size": size, "counts": [0, n, 10**6 - 2 * n, n]} for n in range(1, 151))
        patches = [painting.from_run_lengths(r, size) for r in runs]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10**6
    assert [patch.area for patch in patches] == list(range(2, 302, 2))
