"""nyud's list layout, which is the one that has met real files."""

import numpy as np
import pytest
from PIL import Image

from tests.support.datasets import write_list_layout
from unite.data.labels import ClassMap, DepthMap, NormalMap
from unite.data.layouts.nyud import CLASS_NAMES, open_nyud
from unite.data.preflight import refuse_problems
from unite.data.sampling.augment import Augmentation
from unite.data.sampling.samples import Samples
from unite.utils.errors import UserError

KINDS = {"seg": ClassMap(40), "normal": NormalMap(), "depth": DepthMap()}


def names(frames):
    return [(frames.name(index), frames.labelled(index)) for index in range(len(frames))]


def load(root, index=0, kinds=KINDS, split="train"):
    refuse_problems(frames := open_nyud(root, split, list(kinds)))
    return Samples(frames, kinds, Augmentation()).load(index)


@pytest.fixture
def root(tmp_path):
    return write_list_layout(tmp_path / "nyu v2")


def test_the_real_splits_and_class_names(shared):
    root = shared / "data" / "nyuv2"
    assert [len(open_nyud(root, split, list(KINDS))) for split in ("train", "val")] == [795, 654]
    published = (root / "class_names.txt").read_text().replace("refridg", "refrig").splitlines()
    assert list(CLASS_NAMES) == published


def test_real_files_decode_to_their_pixels(shared):
    root = shared / "data" / "nyuv2-release"
    sample = load(root, split="val")
    image, seg, stored = (
        np.asarray(Image.open(root / folder / "0061.png"))
        for folder in ("img", "seg", "normal_mask")
    )
    assert np.array_equal(sample["image"].permute(1, 2, 0), image)
    assert np.array_equal(sample["seg"], seg)
    assert np.array_equal(sample["depth"], np.load(root / "depth/0061.npy").squeeze().astype("f"))
    normal, zero = sample["normal"].permute(1, 2, 0).numpy(), (stored == 127).all(-1)
    invalid = zero | (stored == 255).all(-1)
    assert zero.any()
    assert np.array_equal(~normal.any(-1), invalid)
    np.testing.assert_allclose(normal[~invalid], stored[~invalid] / 127.5 - 1, atol=0.02)


def test_real_normals_have_x_in_the_first_channel(shared):
    """Walls on the left face right, which is what mirroring relies on."""
    samples = [load(shared / "data" / "nyuv2", index) for index in range(0, 795, 40)]
    walls = sum(sample["normal"] * (sample["seg"] == 0) for sample in samples)
    sideways = walls[..., :160].mean((1, 2)) - walls[..., -160:].mean((1, 2))
    assert sideways.abs().argmax() == 0
    assert sideways[0] > 0


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace("\n", "\r").rstrip(),
        lambda text: text.replace(" ", " \t ").replace("/", "\\"),
        lambda text: text.replace("/img", "img").replace("\n", "  \n"),
        lambda text: 2 * text.replace("/img/", "./img//"),
        lambda text: "".join(reversed(text.splitlines(keepends=True))),
    ],
)
def test_lists_as_people_save_them(root, resave):
    clean = open_nyud(root, "train", list(KINDS))
    path = root / "list" / "training_seg.txt"
    path.write_bytes(resave(path.read_text()).encode())
    saved = open_nyud(root, "train", list(KINDS))
    assert (names(saved), saved.problems) == (names(clean), [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "training_seg.txt is empty"),
        ("img/0.png\n", "line 1: expected IMAGE LABEL"),
        (
            "\nimg/0.png seg/9.png\nimg/1.png seg/1.png\nimg/2.png seg/2.png",
            "line 2: .*9.png does not exist",
        ),
        ("img/0.png seg/0.png\n", "training_seg.txt lacks img/1.png"),
        ("img/0.png seg/0.png\nimg/0.png seg/1.png\n", "line 2: img/0.png already has another"),
    ],
)
def test_bad_lists(root, text, message):
    (root / "list" / "training_seg.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        load(root)


def test_another_ignore_label(root):
    Image.fromarray(np.tile(np.uint8([3, 40]), (40, 24))).save(root / "seg" / "0.png")
    assert load(root, kinds={"seg": ClassMap(40, 40)})["seg"][0, :2].tolist() == [3, 255]
