"""Maps with labels that lie on them, cut into blocks."""

import json
import math
import shutil
import sys

import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image

from tests.support.commands import CONST, SMALL_OWN_DATA, metrics, refusal, sets, unite
from tests.support.scenes import LEFT, TOP, UTM, box, texture, write_map, write_shapes
from unite.building import build, splits
from unite.building.datasets import own_folder
from unite.building.resolve import resolve
from unite.data.labels import ClassMap
from unite.data.sources import source_at
from unite.data.sources.bands import BANDS
from unite.data.sources.inputs import InputReader
from unite.inference.trained import record_at
from unite.planning.measure import measure
from unite.settings.layers import Layer, flatten
from unite.storage.selection import find_checkpoint
from unite.utils.errors import UserError
from unite.utils.isolation import isolated

VOID = 255
# The corners are in metres, and the scenes have two pixels to a metre.
PLOTS = [(x, y, x + 12, y + 9) for x in range(3, 125, 22) for y in range(4, 120, 21)]
NAMES = ["roof", "pond"] * (len(PLOTS) // 2)


@pytest.fixture(autouse=True)
def _fresh_caches():
    with isolated():
        yield


def settings(root, **more):
    values = {"DATASET_NAME": "folder", "DATASET_DIR": str(root), "MTL.TASKS": ["seg"]}
    return resolve([Layer(values | {k.replace("__", "."): v for k, v in more.items()}, "the test")])


def pasted(cfg):
    """Each scene's labels, put together from its blocks."""
    frames, kind, masks = splits.training_as_labelled(cfg).frames, build.tasks(cfg)["seg"], {}
    for index in range(len(frames)):
        block = frames.source(index)
        label = frames.label(index, "seg", kind.label_kind, None)
        label = Image.fromarray(label[: block.filled[0], : block.filled[1]])
        whole = masks.setdefault(block.scene.name, np.full(block.scene.size, VOID, np.uint8))
        block.window.cut(whole)[:] = label.resize(block.window[:1:-1], Image.Resampling.NEAREST)
    return masks


def drawn(plots=PLOTS, size=(256, 256)):
    mask = np.zeros(size, np.uint8)
    for (left, top, right, bottom), name in zip(plots, NAMES, strict=False):
        mask[2 * top : 2 * bottom, 2 * left : 2 * right] = 1 + (name == "roof")
    return mask


def field(root, file="labels.geojson", crs="EPSG:4326", area=True):
    write_map(root / "scene.tif", texture(256, 256))
    write_shapes(root / file, [box(*plot) for plot in PLOTS], crs, **{"class": NAMES})
    if area:
        write_shapes(root / "aoi.geojson", [box(-5, -5, 140, 140)])
    return root


def grounds(frames):
    sources = map(frames.source, range(len(frames)))
    corners = ((*s.grid.place(0, 0), *s.grid.place(*s.filled)) for s in sources)
    return shapely.union_all([shapely.box(*corner) for corner in corners])


def test_the_buildings_equal_their_publishers_mask(shared):
    cfg = settings(shared / "data/rasters/buildings")
    answer = np.asarray(Image.open(shared / "data/rasters/buildings-answer.tif")) > 0
    ours = pasted(cfg)["scene.tif"] == 1
    assert (ours & answer).sum() / (ours | answer).sum() > 0.99
    assert cfg.BLOCKS.PIXEL_SIZE == 0.5


def test_roads_in_degrees_get_their_width_in_metres_and_square_pixels(shared):
    root = shared / "data/rasters/roads"
    cfg = settings(root, LABELS__LINE_WIDTH=6)
    with rasterio.open(root / "scene.tif") as file:
        bounds, transform = file.bounds, file.transform
    features = json.loads((root / "roads.geojson").read_text())["features"]
    in_utm = lambda shape: shapely.geometry.shape(  # noqa: E731
        rasterio.warp.transform_geom("EPSG:4326", "EPSG:32611", shape)
    )
    lines = shapely.union_all([in_utm(feature["geometry"]) for feature in features])
    scene = in_utm(shapely.box(*bounds))
    share = lines.buffer(3).intersection(scene).area / scene.area
    assert (pasted(cfg)["scene.tif"] == 1).mean() == pytest.approx(share, rel=0.02)
    block = splits.training_frames(cfg)[0].source(0)
    down, across = block.georeference.pixel_metres(block.size)
    assert down == pytest.approx(across, rel=0.04)
    assert transform.a == pytest.approx(-transform.e)  # in degrees, so not on the ground


@pytest.mark.parametrize(
    ("file", "crs"),
    [("labels.geojson", "EPSG:4326"), ("a/b.gpkg", "EPSG:3857"), ("x.shp", "EPSG:32634")],
)
def test_shapes_in_any_format_and_crs_land_on_their_pixels(tmp_path, file, crs):
    cfg = settings(field(tmp_path, file, crs))
    assert cfg.CLASS_NAMES == ["background", "pond", "roof"]
    np.testing.assert_array_equal(pasted(cfg)["scene.tif"], drawn())


@pytest.mark.parametrize("seed", range(3))
def test_a_rotated_scene_is_labelled_where_its_pixels_centres_are_in_a_shape(tmp_path, seed):
    rng = np.random.default_rng(seed)
    a, b = 0.5 * np.cos(angle := rng.uniform(0, 7)), 0.5 * np.sin(angle)
    grid = rasterio.Affine(a, b, LEFT, b, -a, TOP)
    height, width = rng.integers(130, 250, 2).tolist()

    def placed(x, y):
        return LEFT + a * x + b * y, TOP + b * x - a * y

    write_map(tmp_path / "scene.tif", texture(height, width), transform=grid)
    rings = [shapely.Point(placed(*rng.uniform(20, 110, 2))).buffer(9) for _ in range(4)]
    rings = [ring.difference(ring.centroid.buffer(3)) for ring in rings]
    write_shapes(tmp_path / "trees.gpkg", rings, UTM)
    write_shapes(tmp_path / "trees.gpkg", [box(-300, -300, 300, 300)], UTM, layer="aoi")
    centres = placed(*np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5))
    inside = shapely.contains_xy(shapely.union_all(rings), *centres)
    np.testing.assert_array_equal(pasted(cfg := settings(tmp_path))["scene.tif"], inside)
    assert cfg.CLASS_NAMES == ["background", "trees"]


def test_what_nobody_labelled_is_not_background(tmp_path):
    write_map(tmp_path / "scene.tif", texture(1024, 1024))
    plots = [
        (x + o, y + o, x + o + 4, y + o + 4) for o in (20, 420) for x in (0, 30) for y in (0, 30)
    ]
    write_shapes(tmp_path / "roofs.geojson", [box(*plot) for plot in plots])
    mask = pasted(settings(tmp_path))["scene.tif"]
    assert (mask == 1).sum() == 8 * 8**2
    assert mask[70, 70] == mask[870, 870] == 0
    assert (mask[150:800] == VOID).all()


def test_only_valid_pixels_in_the_area_of_interest_count(tmp_path):
    image = texture(256, 256)
    image[:30] = 0
    write_map(field(tmp_path) / "scene.tif", image, nodata=0)
    write_shapes(tmp_path / "aoi.geojson", [box(0, 0, 100, 90)])
    wanted = drawn()
    wanted[:30] = wanted[180:] = wanted[:, 200:] = VOID
    np.testing.assert_array_equal(pasted(settings(tmp_path))["scene.tif"], wanted)


@pytest.mark.parametrize("places", [("scene.tif", "mask.tif"), ("images/a.tif", "masks/a.tif")])
def test_a_mask_on_another_grid_is_warped(tmp_path, places):
    write_map(tmp_path / places[0], texture(256, 256))
    write_map(tmp_path / places[1], drawn()[40::2, 20::2], step=1, corner=(10, 20))
    (tmp_path / "class_names.txt").write_text("soil\npond\nroof\n")
    wanted = drawn()
    wanted[:40] = wanted[:, :20] = VOID
    np.testing.assert_array_equal(pasted(settings(tmp_path))[places[0]], wanted)


def test_tiles_with_masks_on_their_own_grid_stay_whole_images(tmp_path):
    for n in range(3):
        write_map(tmp_path / f"train/images/{n}.tif", texture(256, 256, n), corner=(128 * n, 0))
        write_map(tmp_path / f"train/seg/{n}.tif", drawn(), corner=(128 * n, 0))
    (tmp_path / "class_names.txt").write_text("soil\npond\nroof\n")
    assert not splits.training_frames(settings(tmp_path))[0].has_blocks
    assert sum(map(len, splits.training_frames(settings(tmp_path, BLOCKS__SIDE=128)))) == 12


def test_a_larger_map_validates_at_the_scale_of_the_training_tiles(tmp_path):
    for n, (split, side) in enumerate([("train", 64)] * 4 + [("val", 256)]):
        place = {"corner": (128 * n, 0)}
        write_map(tmp_path / f"{split}/images/{n}.tif", texture(side, side, n), **place)
        write_map(tmp_path / f"{split}/seg/{n}.tif", drawn()[:side, :side], **place)
    (tmp_path / "class_names.txt").write_text("soil\npond\nroof\n")
    frames = splits.validation_samples(settings(tmp_path)).frames
    assert [frames.source(index).size for index in range(len(frames))] == [(64, 64)] * 16


def test_one_file_labels_scenes_of_two_scales_and_no_held_out_ground_is_trained_on(tmp_path):
    write_map(field(tmp_path) / "later.tif", texture(400, 400, 1), step=0.25, corner=(11, 17))
    training, held_out = splits.training_frames(settings(tmp_path, BLOCKS__PIXEL_SIZE=0.5))
    blocks = [training.source(index) for index in range(len(training))]
    assert {block.scene.name for block in blocks} == {"scene.tif", "later.tif"}
    for block in blocks:
        assert block.georeference.pixel_metres(block.size) == pytest.approx((0.5, 0.5), rel=0.04)
    assert grounds(held_out).area > 0
    assert grounds(held_out).buffer(-1).intersection(grounds(training)).area == 0


def test_a_validation_scene_keeps_its_ground_out_of_training(tmp_path):
    field(tmp_path)
    write_map(tmp_path / "val/scene.tif", texture(100, 100, 1), corner=(20, 20))
    training = splits.training_frames(settings(tmp_path))[0]
    assert grounds(training).area > 0
    assert grounds(training).intersection(box(21, 21, 69, 69)).area == 0


def test_files_named_after_splits_divide_one_scene(tmp_path):
    write_map(tmp_path / "scene.tif", texture(256, 256))
    held = [box(*plot) for plot in PLOTS[-6:]]
    write_shapes(tmp_path / "train.geojson", [box(*plot) for plot in PLOTS[:-6]])
    write_shapes(tmp_path / "val.geojson", held)
    cfg, held = settings(tmp_path), shapely.union_all(held)
    assert not grounds(splits.training_frames(cfg)[0]).intersects(held)
    assert grounds(splits.validation_samples(cfg).frames).covers(
        held.intersection(box(0, 0, 128, 128))
    )


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("source/{}a9.tif", "labels/{}a9.geojson"),
        ("chips/OAM-{}-7.tif", "labels/OAM-{}-7.geojson"),
        ("RGB-PanSharpen/RGB-PanSharpen_AOI_2_Vegas_img{}.tif",
         "geojson/buildings/buildings_AOI_2_Vegas_img{}.geojson"),
        ("train_tier_1/acc/{0}d/{0}d.tif", "train_tier_1/acc/{0}d-labels/{0}d.geojson"),
        ("train/images/{}.tif", "train/labels/{}.json"),
    ],
)  # fmt: skip
def test_tiles_with_footprints_are_read_as_they_are_published(tmp_path, image, label):
    for n in range(5):
        write_map(tmp_path / image.format(n), texture(64, 64, n), corner=(32 * n, 0))
        shapes = [box(32 * n + 2, 3, 32 * n + 4 + n, 9)] if n else []
        write_shapes(tmp_path / label.format(n), shapes, building=["yes"])
    masks = pasted(cfg := settings(tmp_path))
    assert len(cfg.CLASS_NAMES) == 2
    for n in range(5):
        wanted = np.zeros((64, 64), np.uint8)
        wanted[6:18, 4 : 8 + 2 * n] = n > 0
        np.testing.assert_array_equal(masks[image.format(n)], wanted)


def test_pictures_named_after_web_tiles_have_their_place(tmp_path):
    def corner(x, y):
        latitude = math.degrees(math.atan(math.sinh(math.pi * (1 - y / 2**18))))
        return x / 2**19 * 360 - 180, latitude

    (tmp_path / "input").mkdir()
    for n in range(4):
        Image.fromarray(texture(64, 64, n)).save(tmp_path / f"input/OAM-{280000 + n}-200000-19.png")
    roof = shapely.box(*corner(280000.5, 200000.25), *corner(280003.5, 200000.5))
    feature = {"type": "Feature", "properties": {}, "geometry": roof.__geo_interface__}
    content = {"type": "FeatureCollection", "features": [feature]}
    (tmp_path / "input/labels.geojson").write_text(json.dumps(content))
    wanted = np.zeros((64, 256), np.uint8)
    wanted[16:32, 32:224] = 1
    np.testing.assert_array_equal(np.hstack(list(pasted(settings(tmp_path)).values())), wanted)


def test_a_shape_keeps_its_identity_across_blocks(tmp_path):
    both = shapely.MultiPolygon([box(2, 2, 8, 8), box(100, 100, 110, 110)])
    write_shapes(field(tmp_path) / "labels.geojson", [box(8, 2, 120, 8), both])
    scenes = own_folder(flatten(settings(tmp_path, BLOCKS__SIDE=128))).reader
    ids = [sorted(shape.object_id for shape in scenes.shapes(name)) for name in scenes.blocks]
    assert ids == [ids[1] + ids[3], ids[1], [], ids[3]]
    assert ids[1] != ids[3]


def test_blocks_have_the_stretch_of_their_scene(tmp_path):
    ramp = (np.arange(256, dtype=np.uint16) * 8 + 300)[:, None] + texture(256, 256)[..., 0]
    write_map(field(tmp_path) / "scene.tif", ramp)
    frames = splits.training_frames(cfg := settings(tmp_path))[0]
    whole = InputReader(source_at(tmp_path / "scene.tif"), stretch=True).read().image
    assert cfg.INPUT_STRETCH
    for index in range(len(frames)):
        wanted = frames.source(index).window.cut(whole)
        np.testing.assert_array_equal(frames.image(index), wanted)
        np.testing.assert_array_equal(frames.examine(index)[0], wanted)


def test_blocks_give_their_further_bands(tmp_path):
    image = np.dstack([texture(256, 256), texture(256, 256, 1)[..., :2]])
    write_map(field(tmp_path) / "scene.tif", image, photometric="minisblack")
    cfg = settings(tmp_path, INPUT_BANDS=[5])
    frames = splits.training_frames(cfg)[0]
    band = frames.label(3, BANDS, build.bands(cfg), None)
    np.testing.assert_array_equal(band, frames.source(3).window.cut(image)[..., 4:])
    assert measure(settings(tmp_path)).bands == (4, 5)


@pytest.mark.parametrize("n_images", [1, 3])
def test_images_with_no_place_take_shapes_in_pixels_as_qupath_saves_them(tmp_path, n_images):
    properties = [{"classification": {"name": name, "color": [1, 2, 3]}} for name in NAMES]
    features = [
        {"type": "Feature", "properties": of, "geometry": shapely.box(*plot).__geo_interface__}
        for plot, of in zip(2 * np.array(PLOTS), properties, strict=True)
    ]
    for n in range(n_images):
        Image.fromarray(texture(256, 256, n)).save(tmp_path / f"{n}.png")
        content = {"type": "FeatureCollection", "features": features}
        (tmp_path / f"{n}.geojson").write_text(json.dumps(content))
    mask = pasted(cfg := settings(tmp_path))["0.png"]
    np.testing.assert_array_equal(mask[8:230, 8:240], drawn()[8:230, 8:240])
    assert bool(cfg.BLOCKS.SIDE) == (n_images == 1)
    assert all(map(len, splits.training_frames(cfg)))


def test_of_a_large_mask_only_the_labelled_part_gives_blocks(tmp_path):
    options = {"tiled": True, "compress": "lzw"}
    mask = np.full((2100, 2100), VOID, np.uint8)
    mask[1400:1656, 900:1156] = drawn()
    write_map(tmp_path / "scene.tif", texture(2100, 2100)[..., 0], **options)
    write_map(tmp_path / "mask.tif", mask, nodata=VOID, **options)
    (tmp_path / "class_names.txt").write_text("soil\npond\nroof\n")
    np.testing.assert_array_equal(pasted(cfg := settings(tmp_path))["scene.tif"], mask)
    for frames in splits.training_frames(cfg):
        labels = (frames.label(i, "seg", ClassMap(3), None) for i in range(len(frames)))
        assert {bool((label != VOID).any()) for label in labels} == {True}


def test_shapes_are_refused_by_name_without_the_extra(tmp_path, monkeypatch):
    field(tmp_path)
    monkeypatch.setitem(sys.modules, "pyogrio", None)
    assert "geojson needs one more package" in refusal("check", tmp_path)


def test_the_class_may_be_any_attribute(tmp_path):
    write_shapes(field(tmp_path) / "labels.geojson", [box(*plot) for plot in PLOTS], Cover=NAMES)
    mask = pasted(settings(tmp_path, LABELS__ATTRIBUTE="cover"))["scene.tif"]
    np.testing.assert_array_equal(mask, drawn())
    with pytest.raises(UserError, match=r"No shape.* 'kind'.* cover"):
        settings(tmp_path, LABELS__ATTRIBUTE="kind")


def test_an_attribute_that_names_each_shape_is_no_class(tmp_path):
    names = [f"house {n}" for n in range(len(PLOTS))]
    write_shapes(field(tmp_path) / "labels.geojson", [box(*plot) for plot in PLOTS], label=names)
    np.testing.assert_array_equal(pasted(settings(tmp_path))["scene.tif"], drawn() > 0)


@pytest.mark.parametrize(
    ("files", "lie_apart", "listed", "classes"),
    [
        (("north", "south"), True, "", ["object"]),
        (("input/roofs_east", "input/roofs_west"), True, "", ["roofs"]),
        (("roof", "pond"), False, "", ["pond", "roof"]),
        (("accra", "kampala"), True, "roof", ["roof"]),
        (("roof", "pond"), True, "roof pond", ["roof", "pond"]),
        (("accra", "kampala"), True, "", None),
        (tuple("abcdefghijklm"), False, " ".join("abcdefghijklm"), list("abcdefghijklm")),
    ],
)
def test_files_are_classes_unless_they_may_be_places(tmp_path, files, lie_apart, listed, classes):
    write_map(tmp_path / "scene.tif", texture(256, 256))
    for n, file in enumerate(files):
        plots = PLOTS[18 * n : 18 * n + 18] if lie_apart else PLOTS[n :: len(files)]
        file, crs = (f"{file}.gpkg", UTM) if n % 2 else (f"{file}.geojson", "EPSG:4326")
        write_shapes(tmp_path / file, [box(*plot) for plot in plots], crs)
    if listed:
        (tmp_path / "class_names.txt").write_text("\n".join(["background", *listed.split()]))
    if not classes:
        assert "accra, kampala have no attribute" in refusal("check", tmp_path)
        return
    mask = pasted(cfg := settings(tmp_path))["scene.tif"]
    assert cfg.CLASS_NAMES[1:] == classes
    assert set(mask[drawn() > 0]) == set(range(1, len(classes) + 1))


def test_labels_that_are_damaged_or_elsewhere_are_refused_by_name(tmp_path):
    write_shapes(field(tmp_path, area=False) / "labels.geojson", [box(9000, 0, 9010, 10)])
    assert "labels.geojson, lies on an image" in refusal("check", tmp_path)
    (tmp_path / "labels.geojson").write_text('{"type": "FeatureCollection", "features": [{')
    assert "labels.geojson cannot be read" in refusal("check", tmp_path)


def test_one_scene_trains_and_is_scored_on_its_held_out_blocks(tmp_path):
    root, run = field(tmp_path / "data"), tmp_path / "run"
    assert "3 used, 0 not used" in unite("check", root).output
    small = sets(SMALL_OWN_DATA)
    unite("train", root, "--out", run, "--batches", 2, "--batch-size", 2, *small)
    assert record_at(find_checkpoint(run))["image_sizes"]["pixel_size"] == pytest.approx(0.5)
    moved = shutil.move(root, tmp_path / "moved")
    scores = json.loads(unite("evaluate", run, "--json", "--set", f"DATASET_DIR={moved}").stdout)
    assert scores["mIoU"] == pytest.approx(metrics(run)["mIoU"], abs=0.01)

    unite("predict", run, moved / "scene.tif", "--out", moved / "out", "--format", "gpkg")
    (moved / "class_names.txt").write_text("background\npond\nroof\n")
    with isolated():
        np.testing.assert_array_equal(pasted(settings(moved))["scene.tif"], drawn())


def test_polygons_that_were_predicted_and_corrected_label_their_whole_scene(tmp_path):
    write_map(tmp_path / "scene.tif", texture(256, 256))
    columns = {"class": ["roof", "pond", None], "covers": ["scene", None, None]}
    write_shapes(tmp_path / "out/gpkg/scene.gpkg", [box(*p) for p in PLOTS[:3]], UTM, **columns)
    (tmp_path / "out/.unite-predictions.jsonl").touch()
    wanted = drawn(PLOTS[:2])
    wanted[drawn(PLOTS[2:3]) > 0] = VOID
    np.testing.assert_array_equal(pasted(settings(tmp_path))["scene.tif"], wanted)


@pytest.mark.parametrize("corner", [(0, 0), (500, 0)])
def test_a_corrected_flight_joins_an_earlier_one_with_its_own_labels_only(tmp_path, corner):
    write_map(field(tmp_path) / "later.tif", texture(256, 256, 1), corner=corner)
    shapes = [shapely.affinity.translate(box(*plot), corner[0]) for plot in PLOTS[:2]]
    write_shapes(tmp_path / "later.gpkg", shapes, UTM, **{"class": NAMES[:2]}, covers=["scene"] * 2)
    masks = pasted(settings(tmp_path))
    np.testing.assert_array_equal(masks["scene.tif"], drawn())
    np.testing.assert_array_equal(masks["later.tif"], drawn(PLOTS[:2]))


def test_a_saved_map_is_scored_by_place(tmp_path):
    root = field(tmp_path / "data")
    (tmp_path / "out/seg").mkdir(parents=True)
    Image.fromarray(drawn()).save(tmp_path / "out/seg/scene.png")
    data = sets({"DATASET_NAME": "folder", "DATASET_DIR": root, "MTL.TASKS": "[seg]"})
    assert (
        json.loads(unite("score", CONST, tmp_path / "out", "--json", *data).stdout)["mIoU"] == 100
    )
