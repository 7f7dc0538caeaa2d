import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.oracles import depth_metrics, normal_metrics, seg_metrics
from unite.reports.page import _confusion
from unite.tasks import Depth, Normal, Seg
from unite.tasks.evaluator import Evaluator, metric_names
from unite.tasks.losses import mean_losses

NAMES = ("a", "b", "c", "only predicted", "nowhere")


def make_evaluator():
    tasks = {"seg": Seg("seg", NAMES), "normal": Normal("normal"), "depth": Depth("depth")}
    return Evaluator(tasks, {"seg": 1, "normal": 5, "depth": 2})


def random_set(seed, n=7):
    torch.manual_seed(seed)
    labels = {"seg": torch.randint(3, (n, 6, 5)).byte(), "normal": torch.randn(n, 3, 6, 5)}
    outputs = {"seg": torch.randn(n, 5, 6, 5), "normal": labels["normal"] + torch.randn(n, 3, 6, 5)}
    outputs["seg"][:, 4] = -20
    labels["seg"][torch.rand(n, 6, 5) < 0.3] = 255
    labels["seg"][0] = 255
    labels["normal"] /= labels["normal"].norm(dim=1, keepdim=True)
    labels["normal"] *= torch.rand(n, 1, 6, 5) < 0.7
    labels["depth"] = (1 + 4 * torch.rand(n, 6, 5)) * (torch.rand(n, 6, 5) < 0.8)
    outputs["depth"] = labels["depth"][:, None] + torch.randn(n, 1, 6, 5)
    return outputs, labels


def part(tensors, indices):
    return {name: tensor[indices] for name, tensor in tensors.items()}


def update(evaluator, outputs, labels):
    evaluator.add(evaluator.count([(slice(None), outputs)], labels)[0])


def oracle(outputs, labels):
    logits, classes = outputs["seg"].double().numpy(), labels["seg"].numpy()
    valid = classes != 255
    rows = np.moveaxis(logits, 1, -1)[valid]
    seg_loss = np.mean(np.log(np.exp(rows).sum(1)) - rows[np.arange(len(rows)), classes[valid]])
    a, b = (np.moveaxis(x["normal"].double().numpy(), 1, -1) for x in (outputs, labels))
    a, b = a[b.any(-1)], b[b.any(-1)]
    normal_loss = 1 - np.mean(
        (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    )
    known = labels["depth"] > 0
    guess, truth = outputs["depth"][:, 0][known].double().numpy(), labels["depth"][known].numpy()
    return {
        "validation_loss": seg_loss + 5 * normal_loss + 2 * np.abs(guess - truth).mean(),
        "depth_loss": np.abs(guess - truth).mean(),
        **depth_metrics(guess.clip(0.001), truth),
        "seg_loss": seg_loss,
        "normal_loss": normal_loss,
        **seg_metrics(logits.argmax(1), classes),
        **normal_metrics(a, b),
    }


@given(seed=st.integers(0, 999), batch_size=st.integers(1, 7), slots=st.integers(1, 9))
def test_any_batch_size_order_and_slot_count_gives_the_oracles_metrics(seed, batch_size, slots):
    outputs, labels = random_set(seed)
    evaluators = [make_evaluator() for _ in range(slots)]
    for turn, batch in enumerate(torch.randperm(7).split(batch_size)):
        update(evaluators[turn % slots], part(outputs, batch), part(labels, batch))
    evaluators[0].merge([evaluator.state() for evaluator in evaluators])
    scores, expected = evaluators[0].compute(), oracle(outputs, labels)

    assert list(scores.metrics) == metric_names(evaluators[0].tasks)
    assert all(type(value) is float for value in scores.metrics.values())
    ratios = expected["mIoU"] / 50, 20 / expected["mean"], 0.5 / expected["depth_rmse"]
    expected["overall"] = 100 * np.cbrt(np.prod(ratios))
    assert scores.metrics.pop("median") == pytest.approx(expected.pop("median"), abs=0.003)
    assert scores.metrics == pytest.approx(expected, rel=1e-5)
    assert math.isnan(scores.details["seg"]["class_iou"]["nowhere"])
    assert scores.details["seg"]["class_iou"]["only predicted"] == 0


def test_memory_does_not_grow_with_the_set():
    evaluator, sizes = make_evaluator(), []
    for seed in range(3):
        outputs, labels = random_set(seed)
        update(evaluator, outputs, labels)
        sizes.append(sum(v.numel() for of in evaluator.state()[0].values() for v in of.values()))
    assert sizes[0] == sizes[2]


@pytest.mark.parametrize("n", [2, 40, 255, 256, 700])
def test_the_predicted_class_is_the_first_of_the_likeliest(n):
    logits = torch.randint(-n, 1, (2, n, 9, 11)).float()  # with ties
    logits[0, -1, 0, 0], logits[0, :, 0, 1], logits[0, :, 0, 2] = math.inf, -math.inf, math.nan
    found = Seg("seg", list(map(str, range(n)))).predict(logits)
    assert found.tolist() == logits.numpy().argmax(1).tolist()


def test_known_angles():
    task = Normal("normal")
    angles = torch.tensor([0, 11.24, 11.26, 44.9, 180], dtype=torch.float64).deg2rad()
    predictions = torch.stack([angles.cos(), angles.sin(), 0 * angles])
    predictions = torch.cat([predictions, torch.zeros(3, 1)], dim=1)  # no direction counts as 90°
    label = torch.tensor([1.0, 0, 0])[:, None].expand(3, 6)
    metrics = task.metrics(
        task.metric_state(predictions[None, :, None].float(), label[None, :, None])
    )
    assert metrics["mean"] == pytest.approx((11.24 + 11.26 + 44.9 + 180 + 90) / 6)
    assert metrics["median"] == pytest.approx((11.26 + 44.9) / 2, abs=0.005)
    assert [metrics[k] for k in ("11.25", "22.5", "45")] == pytest.approx([100 / 3, 50, 200 / 3])


@pytest.mark.parametrize("noise", [0, 1e-4, 1e-2, 1])
def test_small_angles_are_not_lost_to_rounding(noise):
    task = Normal("normal")
    label = task.predict(torch.randn(1, 3, 90, 90))
    prediction = task.predict(label + noise * torch.randn_like(label))
    expected = normal_metrics(*(x[0].flatten(1).T.numpy() for x in (prediction, label)))
    metrics = task.metrics(task.metric_state(prediction, label))
    assert metrics.pop("median") == pytest.approx(expected.pop("median"), abs=0.003)
    assert metrics == pytest.approx(expected, abs=1e-4)


def test_training_losses_are_means_over_valid_pixels():
    outputs, labels = random_set(0)
    losses, expected = mean_losses(make_evaluator().tasks, outputs, labels), oracle(outputs, labels)
    assert losses.tolist() == pytest.approx([expected[f"{name}_loss"] for name in labels], rel=1e-5)


def test_a_void_batch_adds_zero_and_still_has_gradients():
    outputs, labels = random_set(0)
    labels = {name: 0 * label + 255 * (name == "seg") for name, label in labels.items()}
    evaluator = make_evaluator()
    update(evaluator, outputs, labels)
    metrics = evaluator.compute().metrics
    assert metrics["validation_loss"] == 0
    assert math.isnan(metrics["mIoU"])
    assert math.isnan(metrics["mean"])
    assert math.isnan(metrics["depth_rmse"])

    outputs = {name: output.bfloat16().requires_grad_() for name, output in outputs.items()}
    losses = mean_losses(evaluator.tasks, outputs, labels)
    losses.sum().backward()
    assert (losses.tolist(), losses.dtype) == ([0, 0, 0], torch.float32)
    assert not any(output.grad.any() for output in outputs.values())


def test_a_report_shows_the_same_confusion_from_the_cells_as_from_the_matrix():
    matrix = torch.randint(50, (300, 300)) * (torch.rand(300, 300) < 0.05)
    cells = Seg("seg", list(map(str, range(300)))).details({"confusion": matrix})
    dense = {"class_iou": cells["class_iou"], "confusion": matrix.tolist()}
    assert "confusion" not in cells
    rows = _confusion(cells)
    assert rows == _confusion(dense)
    shown = list(map(int, rows))
    np.testing.assert_allclose(
        [*rows.values()], (matrix / matrix.sum(1, True))[shown][:, shown], 1e-6
    )
