"""What cameras really give."""

import json
import sys

import numpy as np
import OpenEXR
import pillow_heif
import pytest
import torch
from PIL import Image, ImageOps
from scipy import ndimage

import unite
from tests.support import exports
from tests.support.commands import CONST, ROOT, SMALL_OWN_DATA, TINY, figures, sets
from tests.support.commands import unite as command
from tests.support.datasets import (
    add_line,
    arrays,
    frame,
    save,
    settings,
    steps,
    validation_set,
    write_folder,
    write_taskonomy,
)
from unite.building.resolve import resolve
from unite.data.geometry.camera import Camera, read_camera
from unite.data.geometry.derived_normals import normals_from_depth
from unite.data.sources import source_at
from unite.data.sources.arrays import upright
from unite.data.sources.photos import read_rgb
from unite.data.synthetic.rooms import FOCAL_LENGTH, Rooms, render
from unite.settings.layers import Layer

RECIPE = ROOT / "experiments/folder/dinov2.yaml"


def warnings(root, **more):
    return " ".join(unite.check(CONST, settings=settings(root, **more))["warnings"])


def rooms_camera(height, width):
    return Camera(*[FOCAL_LENGTH * width] * 2, (width - 1) / 2, (height - 1) / 2)


def angles(a, b):
    valid = a.any(-1)
    return np.degrees(np.arccos((a * b).sum(-1)[valid].clip(-1, 1))), valid.mean()


SENSORS = {  # with the most median and mean error, in degrees
    "exact": (lambda z, rng: z, 0.05, 1),
    "millimetres": (lambda z, rng: z.round(3), 0.1, 1),
    "noise": (lambda z, rng: (z + 0.0015 * z**2 * rng.normal(size=z.shape)).round(3), 2, 4),
    "disparity steps": (lambda z, rng: (348 / np.round(348 / z)).round(3), 1, 3),
}


@pytest.mark.parametrize("sensor", SENSORS)
@pytest.mark.parametrize("scene", [0, 1])
def test_derived_normals_are_the_rooms_exact_ones(sensor, scene):
    size, (measure, median, mean) = (480, 640), SENSORS[sensor]
    maps = render(Rooms("train", 0, size).scene(scene), size)
    depth = measure(maps["depth"].astype(float), np.random.default_rng(0))
    depth[100:120, 300:330] = 0
    normals = normals_from_depth(depth, *rooms_camera(*size).rays(size, ""))
    errors, share = angles(normals, maps["normal"])
    assert (np.median(errors) < median, errors.mean() < mean, share > 0.9) == (True,) * 3
    np.testing.assert_allclose(np.linalg.norm(normals[normals.any(-1)], axis=1), 1, atol=1e-5)
    nearby = [
        filter_(maps["depth"], 3) for filter_ in (ndimage.maximum_filter, ndimage.minimum_filter)
    ]
    across = nearby[0] > 1.15 * nearby[1]
    assert across.any()
    assert normals[across].any(-1).mean() <= 0.002 * (sensor == "noise")
    assert not normals[ndimage.binary_dilation(depth == 0)].any()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"fx": 600, "fy": 610, "cx": 320.5, "cy": 240.5}'),
        (
            "a.json",
            '{"width": 640, "height": 480, "fx": 600, "fy": 610, "ppx": 320.5, "ppy": 240.5}',
        ),
        ("a.json", '{"intrinsic_matrix": [600, 0, 0, 0, 610, 0, 320.5, 240.5, 1]}'),
        (
            "a.yaml",
            "image_width: 640\nimage_height: 480\n"
            "camera_matrix:\n  data: [600, 0, 320.5, 0, 610, 240.5, 0, 0, 1]",
        ),
        ("a.yaml", "K: [600., 0, 320.5, 0, 610, 240.5, 0, 0, 1]\n---\n"),
        ("a.json", '{"intrinsic_matrix": [[600, 0, 320.5], [0, 610, 240.5], [0, 0, 1]]}'),
        ("a.json", '{"w": 640, "h": 480, "K": [600, 0, 0, 0, 610, 0, 320.5, 240.5, 1]}'),
        (
            "a.yml",
            "%YAML:1.0\n---\ncameraMatrix: !!opencv-matrix\n   rows: 3\n   dt: d\n"
            "   data: [ 6.e+02, 0., 3.205e+02, 0.,\n       610., 240.5, 0., 0., 1. ]\n",
        ),
    ],
    ids=["plain", "RealSense", "Open3D", "ROS file", "ROS message", "rows", "Record3D", "OpenCV"],
)
def test_the_forms_of_a_camera(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    right, up = (camera := read_camera(tmp_path / name)).rays((480, 640), "")
    assert (right[620], up[0, 0]) == pytest.approx((299.5 / 600, 240.5 / 610))
    if "width" in text or '"w"' in text:  # which lets it serve a frame of half that size
        assert camera.rays((240, 320), "")[0][310] == pytest.approx(300 / 600)
    with pytest.raises(unite.UserError, match=f"{name}.*but b.png is 1920×1080"):
        camera.rays((1920, 1080), "b.png")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{fx: 4.25, fy: 4.25, cx: 130.5, cy: 93.5}", "not in pixels"),
        ("{fx: 26, fy: 26, cx: 320, cy: 240, w: 640, h: 480}", "not in pixels"),
        ("{fx: 600, fy: 200, cx: 320, cy: 240}", "so unlike"),
        ("{fx: 600, fy: 600, cx: 0.5, cy: 0.5, w: 640, h: 480}", "at the image's edge"),
        ("K: [600, 0, 320, 0, 600, 240, 320, 240, 1]", "last row"),
        ("{fx: 600, fy: 600, cx: 320, cy: 240, depth_scale: -1}", "depth scale is -1"),
        ("K: " + "[" * 30 + "]" * 30, "levels deep"),
    ],
)
def test_a_camera_that_cannot_be(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(unite.UserError, match=f"a.yaml.*{message}"):
        read_camera(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("name", "scale"), [("camera", 0.00025), ("val/camera", 4000), ("val/camera/100", 0.25)]
)
def test_a_cameras_depth_scale(tmp_path, name, scale):
    root, metres = write_folder(tmp_path), frame(100)["depth"]
    save(root / "val/depth/100.png", steps(metres, 4000))
    path = root / f"{name}.json"
    add_line(path, json.dumps({"fx": 38, "fy": 38, "cx": 23.5, "cy": 19.5, "depth_scale": scale}))
    for more, factor in (({}, 1), ({"CAMERA": str(path)}, 1), ({"LABELS__DEPTH_UNIT": "mm"}, 4)):
        depth = validation_set(root, tasks=["depth"], **more).load(0)["depth"]
        np.testing.assert_allclose(depth, factor * metres, atol=0.001)


@pytest.mark.parametrize("step", [0.01, 0.04])
def test_normals_of_coarsely_stepped_depth_are_not_striped(step):
    right, up = rooms_camera(240, 320).rays((240, 320), "")
    normal = np.array([0.28, -0.96, 0])
    depth = -3 / (normal[0] * right + normal[1] + 0 * up)
    errors, share = angles(normals_from_depth((depth / step).round() * step, right, up), normal)
    assert (errors.max() < 3, share > 0.9) == (True, True)


def test_a_folder_with_depth_and_cameras_has_normals(tmp_path):
    sizes = [(96, 128), (128, 96), (96, 128)]
    root = write_folder(tmp_path, sizes)
    for path in root.glob("*/normal/*"):
        path.unlink()
    with pytest.raises(unite.UserError, match=r"give depth and a camera\.json"):
        unite.check(CONST, settings=settings(root, tasks=["normal"]))
    for name, size in (
        ("camera", sizes[0]),
        ("val/camera/101", sizes[1]),
        ("train/camera/1", sizes[1]),
    ):
        add_line(root / f"{name}.json", json.dumps(vars(rooms_camera(*size))))
    assert "normals derived" in unite.check(RECIPE, settings={"DATASET_DIR": root})["format"]
    samples = validation_set(root, tasks=["normal"])
    for index, size in enumerate(sizes):
        errors, share = angles(
            arrays(samples.load(index))["normal"], frame(100 + index, size)["normal"]
        )
        assert (np.median(errors) < 1, share > 0.8) == (True, True)
    expected = samples.load(0)["normal"]
    (root / "camera.json").write_text('{"fx": 1.2}')
    given = validation_set(root, tasks=["normal"], CAMERA="[102.4, 102.4, 63.5, 47.5]")
    assert torch.equal(given.load(0)["normal"], expected)
    with pytest.raises(unite.UserError, match=r"camera\.json cannot be read.*no fy"):
        validation_set(root, tasks=["normal"])


def test_the_reference_case_of_depth_and_a_camera(shared):
    sample = arrays(validation_set(shared / "data/user-cases/depth-and-camera").load(0))
    crate = sample["seg"] == 1
    errors, share = angles(sample["normal"], np.where(crate[..., None], (0, -1, 0), (0, -0.8, 0.6)))
    assert (errors.max() < 1, share > 0.9) == (True, True)
    assert not sample["normal"][crate & ~ndimage.binary_erosion(crate)].any()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_labels_in_a_photos_stored_orientation(tmp_path, orientation):
    exif, maps, size = Image.Exif(), frame(0, (96, 96)), (96, 96)
    exif[0x112] = orientation
    for suffix in ("jpg", "png", "tiff", "webp"):
        path = save(tmp_path / f"a.{suffix}", maps["image"][:50], exif=exif)
        assert source_at(path).header.size == read_rgb(source_at(path)).size[::-1]
    shown = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))
    assert (upright(maps["image"][:50], orientation) == shown).all()

    back, root = {6: 8, 8: 6}.get(orientation, orientation), tmp_path / "set"
    for split, image in (("train", 255 - maps["image"]), ("val", maps["image"])):
        save(root / f"{split}/images/a.jpg", upright(image, back), exif=exif)
        save(root / f"{split}/seg/a.png", upright(maps["seg"], back))
        save(root / f"{split}/depth/a.npy", upright(maps["depth"], back))
    add_line(root / "camera.json", json.dumps(vars(rooms_camera(*size))))
    own = {"MTL__N_OUTPUT_PER_TASK": [6, 3, 1]}
    assert ("LABELS.ORIENTATION" in warnings(root, **own)) == (orientation > 1)
    assert "EXIF" not in warnings(root, LABELS__ORIENTATION="upright", **own)
    sample = arrays(validation_set(root, LABELS__ORIENTATION="stored", **own).load(0))
    assert (sample["seg"] == maps["seg"]).all()
    assert np.median(angles(sample["normal"], maps["normal"])[0]) < 0.1


@pytest.mark.parametrize("far", [1e10, 1000, 65.535])
def test_a_far_background(tmp_path, far):
    root = write_folder(tmp_path / "set")
    for path in list(root.glob("*/depth/*")):
        depth = frame(int(path.stem))["depth"]
        depth[:5], depth[5] = far, 0.05
        save(path.with_suffix(".npy"), depth)
        path.unlink()
    assert "LABELS.DEPTH_RANGE" in warnings(root)
    train = ["train", CONST, "--out", tmp_path / "run", "--batches", 1, *TINY]
    assert "LABELS.DEPTH_RANGE" in command(*train, *sets(settings(root))).stderr
    assert warnings(root, LABELS__DEPTH_RANGE=[0.1, 50]) == ""
    depth = validation_set(root, LABELS__DEPTH_RANGE=[0.1, 50]).load(0)["depth"]
    assert (depth[:6] == 0).all()
    assert (depth[6:].numpy() == frame(100)["depth"][6:]).all()


def test_cityscapes_has_a_cap_but_its_stored_runs_do_not():
    own = {"DATASET_NAME": "cityscapes", "MTL.TASKS": ["depth"]}
    assert resolve([Layer(own, "new")]).LABELS.DEPTH_RANGE == [0, 100]
    assert resolve([Layer(own, "old", stored=True)]).LABELS.DEPTH_RANGE == [0, 0]


def test_a_value_that_the_value_map_leaves_out(tmp_path):
    exports.suffixed_masks(tmp_path)
    for path in tmp_path.glob("*/seg/*"):
        save(path, np.array([0, 128, 255], "B")[exports.mask(0)])
    share = 100 * (exports.mask(0) == 2).mean()
    found = warnings(tmp_path, tasks=["seg"], LABELS__VALUE_MAP={128: 1})
    assert f"The value 255 is {share:.0f}% of the train pixels" in found
    assert "255" not in warnings(tmp_path, tasks=["seg"], LABELS__VALUE_MAP={128: 1, 255: -1})


@pytest.mark.slow
def test_a_thermal_image_keeps_its_contrast_in_training_prediction_and_export(tmp_path):
    exports.suffixed_masks(root := tmp_path / "set")
    for path in root.glob("*/images/*"):
        raw = 7400 + 900 * int(path.stem[1]) + 9 * exports.mask(int(path.stem[1])).astype("H")
        raw[0, 0] = 65535  # a hot pixel
        save(path, raw)
    seen = validation_set(root, tasks=["seg"]).load(0)["image"][0].numpy()
    greys = [np.median(seen[exports.mask(2) == number]) for number in range(3)]
    assert np.diff(greys).min() > 40
    assert "INPUT_STRETCH" in warnings(root, tasks=["seg"], INPUT_STRETCH=False)

    own = SMALL_OWN_DATA | {"DATASET_DIR": root, "INPUT_SHORT_SIDE": 0}
    run = unite.train(RECIPE, tmp_path / "run", settings=own, batches=15, batch_size=2)
    unite.predict(run, root / "val/images", tmp_path / "out")
    scores = unite.score(RECIPE, tmp_path / "out", settings=own)
    assert scores["mIoU"] == pytest.approx(run.metrics["mIoU"], abs=0.5)
    assert scores["mIoU"] > 50
    raw = np.asarray(Image.open(root / "val/images/f2.png"))
    predicted = unite.load(run).predict(raw)["seg"]
    assert (predicted == np.asarray(Image.open(tmp_path / "out/seg/f2.png"))).all()
    if torch.__version__ >= "2.9":
        unite.export(run, tmp_path / "m.pt2")
        image = torch.tensor(raw.astype("f")).expand(1, 3, -1, -1).contiguous()
        logits = torch.export.load(tmp_path / "m.pt2").module()(image)["seg"]
        assert (logits[0].argmax(0).numpy() == predicted).mean() > 0.99


def test_a_fourth_band_that_is_not_alpha(tmp_path):
    root, image = write_folder(tmp_path), frame(100)["image"]
    save(root / "val/images/100.png", np.dstack([image, 255 * (image[..., :1] > 99).astype("B")]))
    assert warnings(root) == ""
    (root / "val/images/100.png").unlink()
    for name, mode in (("100.png", "RGBA"), ("100.tif", "RGBX"), ("100.npy", "")):
        bands = np.dstack([image, image[..., 1]])
        path = save(
            root / "val/images" / name,
            Image.frombytes(mode, (48, 40), bands.tobytes()) if mode else bands,
        )
        assert "fourth band" in warnings(root)
        assert (arrays(validation_set(root).load(0))["image"] == image).all()
        path.unlink()


def test_heic_photos_and_exr_depth(tmp_path, monkeypatch):
    root, maps = write_folder(tmp_path), frame(100)
    for name in ("images", "depth"):
        (root / f"val/{name}/100.png").unlink()
    exif = Image.Exif()
    exif[0x112] = 6
    stored = Image.fromarray(np.rot90(maps["image"]))
    pillow_heif.encode(
        "RGB",
        stored.size,
        stored.tobytes(),
        root / "val/images/100.HEIC",
        exif=exif.tobytes(),
        quality=-1,
        chroma=444,
    )
    channels = {"ViewLayer.Depth.Z": maps["depth"], "RGB": np.ones((40, 48, 3), "f")}
    OpenEXR.File({}, channels).write(str(root / "val/depth/100.exr"))
    sample = arrays(validation_set(root).load(0))
    np.testing.assert_allclose(sample["image"], maps["image"].astype(int), atol=4)
    assert (sample["depth"] == maps["depth"]).all()
    assert source_at(root / "val/images/100.HEIC").header.size == (40, 48)
    for module, package in (("OpenEXR", "OpenEXR"), ("pillow_heif", "pillow-heif")):
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(unite.UserError, match=f"100.*pip install {package}"):
            validation_set(root)


@pytest.mark.parametrize("name", ["taskonomy", "folder"])
def test_bad_frames_are_skipped_and_counted(tmp_path, name):
    write = write_taskonomy if name == "taskonomy" else write_folder
    root, clean = write(tmp_path / "set", [(40, 48)] * 6), write(tmp_path / "clean", [(40, 48)] * 2)

    def file(number, part):
        return next(p for p in root.glob(f"*/{part}*/*") if str(number) in p.stem.split("_")[:2])

    for first in (0, 100):
        file(first + 2, "depth").write_bytes(b"")
        path = file(first + 3, "normal")
        path.write_bytes(path.read_bytes()[:200])
        save(file(first + 4, "depth"), steps(np.ones((20, 24))))
        (path := file(first + 5, "seg")).unlink()
        path.symlink_to("nowhere")
    own = settings(root, name) | ({"SKIP_BAD_FRAMES": True} if name == "folder" else {})
    found = " ".join(unite.check(CONST, settings=own)["warnings"])
    assert "3 of 5 val frames are bad" in found
    assert "Skipped 1 train frames that lack a file" in found
    run = tmp_path / "run"
    log = command("train", CONST, "--out", run, "--epochs", 1, *TINY, *sets(own)).stderr
    assert "Skipped 3 of 5 training frames" in log
    assert "Skipped 3 of 5 validation frames" in log
    scores = unite.evaluate(run, settings={"DATASET_DIR": clean})
    assert figures(unite.evaluate(run)) == pytest.approx(figures(scores), abs=0.01)
    with pytest.raises(unite.UserError, match="does not exist"):
        unite.evaluate(run, settings={"SKIP_BAD_FRAMES": False})
    for path in root.glob("*/depth*/*"):
        path.write_bytes(b"")
    with pytest.raises(unite.UserError, match="cannot be read"):
        unite.evaluate(run)
