"""Inputs beyond RGB. In these data sets, only the extra band tells the classes apart."""

import json

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import unite as api
from tests.support.datasets import add_line, save, settings
from unite.building import splits
from unite.building.resolve import resolve
from unite.data.sources.bands import BANDS
from unite.modules.predictor import resized_input
from unite.settings.layers import Layer

SMALL = {"MTL.BACKBONE_TYPE": "Mini", "MTL.WEIGHT_PER_TASK": "random", "INPUT_SHORT_SIDE": 48}
SMALL |= {"TRAIN.HEAD_CROP": 32, "CACHE.ENABLED": False, "SPEED.CPU": "float32", "BASE_LR": 0.02}


def scenes(root):
    add_line(root / "class_names.txt", "far\nnear")
    for index in range(8):
        rng, folder = np.random.default_rng(index), root / ("train" if index < 6 else "val")
        mask = np.kron(rng.integers(2, size=(4, 5), dtype="B"), np.ones((16, 16), "B"))
        image = np.kron(rng.integers(256, size=(8, 10, 3), dtype="B"), np.ones((8, 8, 1), "B"))
        save(folder / f"seg/{index}.png", mask)
        yield folder, index, image, mask


def write_rgbd(root):
    """The sensor counts quarters of a millimetre, and each seventh column is a hole."""
    for folder, index, image, mask in scenes(root):
        depth = np.where(mask, 4000, 12000).astype(np.uint16)
        depth[:, ::7] = 0
        save(folder / f"images/{index}.png", image)
        save(folder / f"depth/{index}.png", depth)
    camera = {"fx": 70, "fy": 70, "cx": 40, "cy": 32, "depth_scale": 0.00025}
    (root / "camera.json").write_text(json.dumps(camera))
    return root


def test_a_sensors_depth_is_an_input_of_every_command(tmp_path):
    data = write_rgbd(tmp_path / "data")
    run = api.train(data, tmp_path / "run", settings=SMALL | {"INPUT_BANDS": "depth"}, batches=40)
    assert run.metrics["mIoU"] > 85
    assert api.evaluate(run)["mIoU"] == pytest.approx(run.metrics["mIoU"], abs=0.1)
    model, photo = api.load(run), data / "val/images/7.png"
    assert model.tasks == {"seg": "seg"}

    (data / "camera.json").unlink()
    expected = model.predict(photo)["seg"]
    assert (expected == np.asarray(Image.open(data / "val/seg/7.png"))).mean() > 0.9
    pixels, depth = (np.asarray(Image.open(data / f"val/{f}/7.png")) for f in ("images", "depth"))
    np.testing.assert_array_equal(model.predict(pixels, depth=depth)["seg"], expected)
    api.export(run, file := tmp_path / "model.onnx", size=(64, 80))
    for source in (run, file):
        api.predict(source, [photo], out := tmp_path / f"from {source is run}")
        assert (np.asarray(Image.open(out / "seg/7.png")) == expected).mean() > 0.999
    save(data / "val/depth/7.png", 16000 - depth)
    api.predict(file, [photo], out, overwrite=True)
    assert (np.asarray(Image.open(out / "seg/7.png")) == expected).mean() < 0.3
    api.report(run, page := tmp_path / "report.html")
    assert "val/images/7.png" in page.read_text()

    (data / "val/depth/7.png").unlink()
    for call, words in (
        (lambda: model.predict(pixels), "has no depth"),
        (lambda: model.predict(photo), r"Save it as .*val/depth/7\.png"),
        (lambda: model.predict(pixels, depth=depth[1:]), "Align the depth"),
        (lambda: api.evaluate(run), r"7\.png has no depth"),
        (lambda: api.export(run, tmp_path / "bytes.onnx", input="rgb8"), "takes floats"),
    ):
        with pytest.raises(api.UserError, match=words):
            call()


def test_the_plan_takes_a_tiffs_infrared_and_not_its_alpha(tmp_path, caplog):
    for folder, index, image, mask in scenes(data := tmp_path / "data"):
        infrared = 900 + 700 * mask.astype("H") + image[..., 0]
        bands = np.dstack([257 * image.astype("H"), np.full_like(infrared, 65535), infrared])
        (folder / "images").mkdir(exist_ok=True)
        tifffile.imwrite(folder / f"images/{index}.tif", bands, photometric="rgb", planarconfig=1)
    run = api.train(data, tmp_path / "run", settings=SMALL, batches=40)
    assert "beyond it: 5." in caplog.text
    assert run.metrics["mIoU"] > 85
    model = api.load(run)
    from_file = model.predict(folder / "images/7.tif")["seg"]
    np.testing.assert_array_equal(model.predict(bands)["seg"], from_file)
    with pytest.raises(api.UserError, match="takes band 5, but The array has 3"):
        model.predict(image)


def test_depth_moves_with_its_image_and_is_resized_as_in_prediction(tmp_path):
    values = settings(write_rgbd(tmp_path)) | {"INPUT_BANDS": ["depth"], "MTL.TASKS": ["seg"]}
    values |= {"INPUT_SHORT_SIDE": 40, "TRAIN.OUTPUT_SIZE": [-1, -1], "TRAIN.RANDOM_SCALE": False}
    values |= {"CLASS_NAMES": ["far", "near"]}
    squares = {"TRAIN.RANDOM_TURN": True, "TRAIN.OUTPUT_SIZE": [40, 40]}
    turning = splits.training_samples(resolve([Layer(values | squares, "")]), 0)
    for sample in (turning.load(0, epoch) for epoch in range(12)):
        depth = sample[BANDS][0]
        assert torch.equal(depth[depth > 0], 3.0 - 2 * sample["seg"][depth > 0])
    cfg = resolve([Layer(values | {"TRAIN.RANDOM_MIRROR": False}, "")])
    whole = splits.training_as_labelled(cfg).load(0)
    resized = resized_input(torch.cat([whole["image"], whole[BANDS]])[None], (40, 50))
    assert torch.equal(resized[0, 3:], splits.training_samples(cfg, 0).load(0)[BANDS])


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"MODEL.HEAD": "pyramid"}, "Only the detail head"),
        ({"MTL.TASKS": ["seg", "depth"]}, "given its own labels"),
        ({"DATASET_NAME": "pascal_context"}, "has no depth"),
        ({"INPUT_BANDS": [3]}, "number from 4"),
    ],
)
def test_bands_that_cannot_work_are_refused(values, words):
    with pytest.raises(api.UserError, match=words):
        resolve([Layer({"DATASET_NAME": "rooms", "INPUT_BANDS": ["depth"]} | values, "test")])
