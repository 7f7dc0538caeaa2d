import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import distance_transform_edt

from tests.support.datasets import save
from unite.data.sources import source_at
from unite.tasks import Depth, Edge, Seg
from unite.utils.errors import UserError


def derived(rows, n_classes=3):
    classes = Seg("seg", list(map(str, range(n_classes))))
    void = classes.label_kind.invalid
    stored = np.array([[void if c == "." else int(c) for c in row] for row in rows], void.dtype)
    labels = Edge("edge", classes).label_kind.decode(stored)
    assert labels.dtype == np.uint8
    return ["".join("." if value == 255 else str(value) for value in row) for row in labels]


@pytest.mark.parametrize("n_classes", [3, 300])
@pytest.mark.parametrize(
    ("classes", "edges"),
    [
        ("000111222", "001101100"),
        ("000....111", "00..11..00"),  # a seam
        ("00........11", "0....11....0"),
        ("00.........11", "0...........0"),  # too wide for one
        ("000..000", "00....00"),  # within one class
        ("..000", "...00"),
    ],
)
def test_boundaries_of_a_segmentation(classes, edges, n_classes):
    assert derived([classes] * 2, n_classes) == [edges] * 2
    assert derived([c * 2 for c in classes], n_classes) == [e * 2 for e in edges]


@given(seed=st.integers(0, 99), tolerance=st.floats(0, 0.15))
def test_the_f_score_equals_one_from_distance_transforms(seed, tolerance):
    rng, task = np.random.default_rng(seed), Edge("edge", tolerance=tolerance)
    labels = rng.choice([0, 1, 255], (3, 23, 31), p=[0.88, 0.02, 0.1]).astype(np.uint8)
    labels[:, 0, 0] = 1
    levels = (rng.integers(1, 6, labels.shape) * 50) * (rng.random(labels.shape) < 0.05)
    radius, scores = max(tolerance * math.hypot(23, 31), 1), []
    for level in range(50, 251, 50):
        counts = np.zeros(4)
        for label, own in zip(labels, levels, strict=True):
            true, said = label == 1, (own >= level) & (label != 255)
            right = (distance_transform_edt(~true)[said] <= radius).sum()
            found = (distance_transform_edt(~said)[true] <= radius).sum() * said.any()
            counts += [right, said.sum(), found, true.sum()]
        precision, recall = counts[0] / counts[1], counts[2] / counts[3]
        scores.append(200 * precision * recall / max(precision + recall, 1e-9))
    tally = task.metric_state(torch.tensor(levels / 255), torch.tensor(labels))
    assert task.metrics(tally)["edge_f"] == pytest.approx(max(scores))
    threshold = 255 * task.details(tally)["threshold"]
    assert scores[math.ceil(threshold / 50 - 1e-6) - 1] == pytest.approx(max(scores))


@pytest.mark.parametrize(("shift", "score"), [(0, 100), (6, 100), (7, 0)])
def test_the_tolerance_is_six_pixels_at_480_by_640(shift, score):
    label, task = torch.zeros(1, 480, 640, dtype=torch.uint8), Edge("edge")
    label[:, :, 100] = 1
    assert task.metrics(task.metric_state(label.roll(shift, 2).float(), label))["edge_f"] == score


def test_the_few_edges_weigh_as_much_as_the_rest():
    output, label = torch.randn(2, 1, 9, 11), (torch.rand(2, 9, 11) < 0.1).byte()
    label[:, 0], label[1, 1:] = 255, 0
    losses = Edge("edge").pixel_losses(output, label)
    plain = F.binary_cross_entropy_with_logits(output[:, 0], (label == 1).float(), reduction="none")
    halves = [plain[0][label[0] == side].mean() / 2 for side in (0, 1)]
    expected = torch.stack([sum(halves), plain[1, 1:].mean()])
    torch.testing.assert_close(losses.sum((1, 2)) / 88, expected)


def test_label_files_in_any_form(tmp_path):
    edges, kind = np.eye(5, dtype=bool), Edge("edge").label_kind
    white = Image.fromarray(edges).convert("L")
    forms = [edges, edges.astype("B"), white, white.convert("RGB"), white.convert("P")]
    for index, form in enumerate(forms):
        assert (kind.read(source_at(save(tmp_path / f"{index}.png", form))) == edges).all()
    assert (kind.read(source_at(save(tmp_path / "a.npy", edges.astype("f")))) == edges).all()
    assert "white on black" in kind.doubt(
        kind.read(source_at(save(tmp_path / "inverse.png", ~edges)))
    )
    with pytest.raises(UserError, match="Name a segmentation"):
        Edge("edge", Depth("depth"))
