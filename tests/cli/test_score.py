import numpy as np
import pytest
from PIL import Image

from tests.support.commands import ROOT, figures, refusal, unite
from tests.support.datasets import write_list_layout
from tests.support.oracles import normal_metrics, seg_metrics

RECIPE = ROOT / "experiments" / "nyud" / "cpu.yaml"


def write_guesses(folder, stems, size):
    rng = np.random.default_rng(0)
    seg = rng.integers(8, size=(len(stems), *size), dtype=np.uint8)
    normal = rng.normal((0.3, -1, 0.2), 1, (len(stems), *size, 3)).astype(np.float32)
    for task in ("seg", "normal"):
        (folder / task).mkdir(parents=True)
    for index, stem in enumerate(stems):
        Image.fromarray(seg[index]).save(folder / "seg" / f"{stem}.png")
        np.save(folder / "normal" / f"{stem}.npy", normal[index])
    return seg, normal


@pytest.mark.parametrize("protocol", ["geometric", "nddr"])
def test_real_labels_score_as_the_oracle_says(shared, tmp_path, protocol):
    root, stems = shared / "data" / "nyuv2-release", ["0061", "0774"]
    seg, normal = write_guesses(tmp_path, stems, (480, 640))
    classes, stored = (
        np.stack([Image.open(root / folder / f"{stem}.png") for stem in stems])
        for folder in ("seg", "normal_mask")
    )
    valid = (stored != 255).any(-1)
    if protocol == "geometric":
        valid, stored = valid & (stored != 127).any(-1), stored / 127.5 - 1
    expected = seg_metrics(seg, classes) | normal_metrics(normal[valid], stored[valid])
    expected["overall"] = 100 * np.sqrt(expected["mIoU"] / 50 * 20 / expected["mean"])

    settings = ["--set", f"DATASET_DIR={root}", "--set", f"NORMAL_PROTOCOL={protocol}"]
    scores = figures(unite("score", RECIPE, tmp_path, *settings, "--json").stdout)
    assert scores.pop("normal_protocol") == protocol
    assert scores == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("seg/101.png", None, "101.png does not exist"),
        ("seg/101.png", np.full((40, 48), 255, np.uint8), "101.png holds the value 255"),
        ("seg/101.png", np.zeros((20, 24), np.uint8), "101.png is 20×24, but its label is 40×48"),
        ("normal/101.npy", np.ones((3, 40, 48)), "101.npy holds float64 of shape (3, 40, 48)"),
        ("normal/101.npy", np.full((40, 48, 3), np.nan), "101.npy holds NaN"),
        ("normal/101.npy", np.array([{}]), "101.npy cannot be read"),
    ],
)
def test_bad_predictions_are_named(tmp_path, name, content, message):
    root, out = write_list_layout(tmp_path / "nyu"), tmp_path / "out"
    write_guesses(out, ["100", "101", "102"], (40, 48))
    if content is None:
        (out / name).unlink()
    elif name.endswith(".png"):
        Image.fromarray(content).save(out / name)
    else:
        np.save(out / name, content)
    assert message in refusal("score", RECIPE, out, "--set", f"DATASET_DIR={root}")
