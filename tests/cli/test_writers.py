"""Output formats from plug-ins."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import unite
from tests.support.commands import refusal
from tests.support.commands import unite as command
from tests.support.datasets import frame, save
from unite.inference.writers import base
from unite.utils.parts import register

AREAS = """
from unite.plugins import Writer, register

@register("areas")
class Areas(Writer):
    summary_files = ("areas.csv",)

    def write(self, image, paths):
        return sum(int((strip.predictions["seg"] > 0).sum()) for strip in image.strips())

    def summarise(self, records, folder):
        return ["".join(f"{name},{area}\\n" for name, area in records.items())]
"""


def photos(folder, **indices):
    for name, index in indices.items():
        save(folder / f"{name}.png", frame(index)["image"])
    return folder


def test_a_table_has_a_row_for_each_mask_in_the_folder(tiny_run, tmp_path, no_plugins, monkeypatch):
    monkeypatch.setattr(base, "_STRIP_PIXELS", 300)
    (plugin := tmp_path / "areas.py").write_text(AREAS)
    table = (out := tmp_path / "out") / "areas.csv"
    options = ["--out", out, "--format", "areas", "--set", f"PLUGINS={plugin}"]

    def rows(*names):
        masks = {name: np.asarray(Image.open(out / f"seg/{name}.png")) for name in names}
        return "".join(f"{name},{np.count_nonzero(mask)}\n" for name, mask in masks.items())

    one, two = photos(tmp_path / "one", a=0, b=1), photos(tmp_path / "two", c=2)
    assert "PLUGINS" in refusal("predict", tiny_run, one, *options[:4])
    for batch in (one, two, one):
        command("predict", tiny_run, batch, *options)
    assert table.read_text() == rows("a", "b", "c")

    table.write_text("my notes")
    assert "areas.csv exists" in refusal("predict", tiny_run, two, *options)
    assert table.read_text() == "my notes"

    # One mask is deleted, and another is replaced by a command that writes no table.
    (out / "seg/a.png").unlink()
    unite.predict(tiny_run, photos(one, b=3) / "b.png", out, overwrite=True)
    command("predict", tiny_run, two, *options, "--overwrite")
    assert table.read_text() == rows("c")
    command("predict", tiny_run, one, *options)
    assert table.read_text() == rows("a", "b", "c")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("all.txt", "differ for each image"),
        ("seg/{}.png", "differ for each image"),
        ("../{}.txt", "inside the folder"),
        ("text/{}.txt", "must write text/a.txt"),
    ],
)
def test_a_writers_mistakes_are_named(tiny_run, tmp_path, no_plugins, file, message):
    @register("careless")
    class Careless(base.Writer):
        def files(self, name, source):
            return {"text": file.format(name)}

        def write(self, image, paths):
            pass

    with pytest.raises(unite.UserError, match=message):
        unite.predict(tiny_run, photos(tmp_path, a=0, b=1), tmp_path / "out", formats="careless")


def test_only_the_missing_formats_are_written(tiny_run, tmp_path):
    batch, out = photos(tmp_path / "in", a=0), tmp_path / "out"
    unite.predict(tiny_run, batch, out, formats="coco")
    mask = (out / "seg/a.png").stat()
    shutil.rmtree(out / "coco")
    unite.predict(tiny_run, photos(tmp_path / "more", b=1), out, formats="coco")
    assert "a.png" not in (out / "coco/annotations/instances_default.json").read_text()
    unite.predict(tiny_run, batch, out, formats="overlay")
    assert (out / "overlay/seg/a.jpg").exists()
    assert (out / "seg/a.png").stat().st_ino == mask.st_ino


def test_two_images_at_a_time_keep_their_order_and_their_predictions(tiny_run, tmp_path):
    batch, out = photos(tmp_path / "in", **{f"{i}": i for i in range(5)}), tmp_path / "out"
    torch.set_num_threads(2)
    try:
        unite.predict(tiny_run, batch, out, formats="coco")
        assert ThreadPoolExecutor().submit(torch.get_num_threads).result() == 2
    finally:
        torch.set_num_threads(1)
    images = json.loads((out / "coco/annotations/instances_default.json").read_text())["images"]
    assert [image["file_name"] for image in images] == [f"{i}.png" for i in range(5)]
    model = unite.load(tiny_run)
    for i in range(5):
        expected = model.predict(batch / f"{i}.png")["normal"]
        np.testing.assert_allclose(np.load(out / f"normal/{i}.npy"), expected, atol=1e-5)
