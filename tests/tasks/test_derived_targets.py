"""A kind of task whose label is not its target, and whose prediction needs the whole image."""

import numpy as np
import pytest
import torch
from PIL import Image

import unite
from tests.support.commands import CONST, TINY_SETTINGS
from tests.support.datasets import frames, save, settings, write_folder
from unite.plugins import Task, check_part, register
from unite.tasks.evaluator import Evaluator
from unite.tasks.losses import mean_losses


class Upper(Task):
    """Its label is a mask. It learns each pixel's offset from the mask's middle, down and right."""

    kind = "upper"
    n_outputs = 2
    needs_whole_image = True

    def training_target(self, label):
        places = torch.stack(torch.meshgrid(*map(torch.arange, label.shape[1:]), indexing="ij"))
        inside = (label > 0)[:, None]
        middle = (places * inside).sum((2, 3), True) / inside.sum((2, 3), True).clamp(min=1)
        return places - middle

    def pixel_losses(self, output, target):
        return (output - target).abs().sum(1)

    def predict(self, output):
        """Return 1 above the image's mean, which no strip knows."""
        return (output[:, 0] < output[:, 0].mean((1, 2), True)).float()


@pytest.mark.parametrize("stride", [1, 4])
def test_training_derives_the_target_before_it_thins_the_label(stride):
    task, label = Upper("upper"), torch.zeros(1, 9, 5)
    label[:, :3, :2] = 1
    (output := task.training_target(label))[..., 8, 0] = 100
    label[:, 8, 0] = -1
    loss = mean_losses({"upper": task}, {"upper": output + 1}, {"upper": label}, stride=stride)
    assert loss.item() == pytest.approx(2)


def test_validation_in_strips_derives_and_predicts_on_the_whole_image():
    task, label = Upper("upper"), torch.zeros(1, 8, 5)
    label[:, :4], label[:, 7, 0] = 1, -1
    evaluator, output = Evaluator({"upper": task}, {"upper": 1}), task.training_target(label)
    strips = [(rows, {"upper": output[..., rows, :]}) for rows in (slice(0, 3), slice(3, 8))]
    metrics = evaluator.metrics([evaluator.count(strips, {"upper": label})[0]])
    assert metrics["upper_loss"] == metrics["upper_error"] == 0


def test_it_keeps_the_contract(no_plugins):
    register("upper")(Upper)
    assert check_part("upper")[-1] == "export"


def test_it_trains_and_predicts_an_image_of_many_strips(tmp_path, no_plugins):
    sizes = set()

    @register("upper")
    class Watched(Upper):
        def predict(self, output):
            sizes.add(tuple(output.shape[2:]))
            return super().predict(output)

    data = write_folder(tmp_path / "data")
    for split, index, maps in frames([(40, 48)] * 3):
        save(data / f"{split}/upper/{index}.png", maps["seg"] > 2)
    chosen = TINY_SETTINGS | settings(data, tasks=["upper"])
    run = unite.train(CONST, tmp_path / "run", settings=chosen, batches=1, batch_size=2)
    assert np.isfinite(run.metrics["upper_error"])
    sizes.clear()
    assert unite.load(run).predict(np.zeros((300, 400, 3), "B"))["upper"].shape == (300, 400)
    assert sizes == {(300, 400)}


def test_a_float_tiff_keeps_its_values_as_a_label(tmp_path):
    values = np.array([[0.25, 0.75], [-1, 300]], np.float32)
    Image.fromarray(values).save(path := tmp_path / "a.tif")
    np.testing.assert_array_equal(Upper("upper").read_label(path), values)
