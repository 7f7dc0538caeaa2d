"""Predicting into a folder that holds earlier predictions, and accounting for every input."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from scipy import ndimage

import unite
from tests.support.commands import refusal
from tests.support.commands import unite as command
from tests.support.datasets import film, frame, save
from tests.support.predictions import write_masks
from unite.data.sources import sources_in
from unite.inference.predict import pipeline, threads
from unite.inference.predict.journal import Journal
from unite.inference.writers.point_cloud import _normals_of

BOTH, COCO_FILE = ("coco", "labelme"), "coco/annotations/instances_default.json"


def photos(folder, **indices):
    for name, index in indices.items():
        save(folder / f"{name}.png", frame(index)["image"])
    return folder


def contents(out):
    files = (path for path in out.rglob("*") if path.is_file() and path.name[0] != ".")
    return {path.relative_to(out).as_posix(): path.read_bytes() for path in files}


@pytest.fixture
def predicted(monkeypatch):
    """Counts the images that the network sees."""
    calls, predict = [], pipeline.predict_image
    monkeypatch.setattr(pipeline, "predict_image", lambda *a: calls.append(1) or predict(*a))
    return calls


def test_two_batches_give_what_one_gives(tiny_run, tmp_path):
    batches = photos(tmp_path / "one", a=0, b=1), photos(tmp_path / "two", c=2)
    unite.predict(tiny_run, batches, tmp_path / "whole", formats=BOTH)
    for batch in batches:
        unite.predict(tiny_run, batch, tmp_path / "out", formats=BOTH)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert len(COCO(tmp_path / "out" / COCO_FILE).imgs) == 3


class OneThread(ThreadPoolExecutor):
    """Finishes each call before the next begins, so that the folder holds still for a copy."""

    def submit(self, *arguments):
        wait([future := super().submit(*arguments)])
        return future


def test_a_rerun_finishes_the_job_whenever_the_kill_came(
    tiny_run, tmp_path, monkeypatch, predicted
):
    """A copy of the folder, made as a file is about to appear, is what a kill would leave."""
    batch, out, kills, note = photos(tmp_path / "in", a=0, b=1), tmp_path / "out", [], Journal.note

    def copying(*arguments):
        note(*arguments)
        kills.append(shutil.copytree(out, tmp_path / f"kill{len(kills)}"))

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "note", copying)
        patch.setattr(pipeline, "ThreadPoolExecutor", OneThread)
        patch.setattr(threads, "ThreadPoolExecutor", OneThread)
        unite.predict(tiny_run, batch, out, formats=BOTH)
    for killed in (*kills[1::3], kills[-1]):
        for partial in set(killed.rglob(".unite-*/")) - {killed / ".unite-records"}:
            shutil.rmtree(partial)
        with (killed / ".unite-predictions.jsonl").open("a") as journal:
            journal.write('\n["seg/b.p')
        predicted.clear()
        unite.predict(tiny_run, batch, killed, formats=BOTH)
        assert contents(killed) == contents(out)
    assert not predicted  # the last kill left only the COCO file to write


def test_corrections_stay(tiny_run, tmp_path):
    batch, out = photos(tmp_path / "in", a=0), tmp_path / "out"
    unite.predict(tiny_run, batch, out, formats=BOTH)
    for name in ("labelme/a.json", COCO_FILE):  # edits that keep the size
        (out / name).write_text((out / name).read_text().replace("40", "41", 1))
    (out / "labelme/class_names.txt").write_text("mine\n")
    before = contents(out)
    options = ["--out", out, "--format", "coco", "--format", "labelme"]
    for flags in ([], ["--overwrite"]):
        assert "Kept 2 files" in command("predict", tiny_run, batch, *options, *flags).stderr
    other = photos(tmp_path / "other", a=1)
    assert COCO_FILE in refusal("predict", tiny_run, other, *options, "--overwrite")
    assert contents(out) == before
    unite.predict(tiny_run, other, out, formats="labelme", overwrite=True)
    assert contents(out).items() > before.items()
    assert (out / "labelme/other/a.json").exists()


def test_only_the_same_model_and_image_count_as_done(tiny_run, tmp_path, predicted):
    one, two, out = photos(tmp_path / "one", a=0), photos(tmp_path / "two", a=1), tmp_path / "out"
    moved = [shutil.copytree(one, tmp_path / "moved"), shutil.copytree(two, tmp_path / "old/two")]
    for batch in (one, two, two, one, *moved):
        unite.predict(tiny_run, batch, out)
    assert len(predicted) == 2
    expected = unite.load(tiny_run).predict(two / "a.png")["normal"]
    assert (np.load(out / "normal/two/a.npy") == expected).all()
    assert (np.load(out / "normal/a.npy") != expected).any()

    first = min(tiny_run.glob("checkpoints/*/state_dict.pth"), key=lambda p: p.stat().st_mtime)
    assert "another model" in refusal("predict", first, one, "--out", out)
    mirrored = ["--set", "INFERENCE.MIRROR=true"]
    assert "other settings" in refusal("predict", tiny_run, one, "--out", out, *mirrored)
    assert "another image" in refusal("predict", tiny_run, photos(one, a=2), "--out", out)


def test_every_file_is_used_or_named(tiny_run, tmp_path, predicted):
    batch, out = photos(tmp_path / "in", a=0), tmp_path / "out"
    film(batch / "a.mov", [frame(index)["image"] for index in range(5)])
    strays = [batch / name for name in ("a.npy", "notes.txt", ".hidden.png")]
    many = [batch / f"{number}.xml" for number in range(12)]
    for path in (*strays, *many):
        path.touch()
    for _ in range(2):
        result = command("predict", tiny_run, batch, "--out", out, "--frames")
        assert "1 image and 1 video" in result.stdout
    assert len(predicted) == 6
    assert {"seg/a.png", "seg/a.mp4", "seg/a/000004.png"} < contents(out).keys()
    assert f"name them): {strays[0]}" in result.stderr
    listed = (out / ".unite-skipped.txt").read_text().splitlines()
    assert {*map(str, strays), *map(str, many)} < set(listed)


def test_each_page_of_a_stack_is_predicted(tiny_run, tmp_path):
    first, *rest = pages = [Image.fromarray(frame(index)["image"]) for index in range(3)]
    first.save(stack := tmp_path / "stack.tif", save_all=True, append_images=rest)
    assert len(sources_in(stack)) == 3
    assert len(unite.predict(tiny_run, tmp_path, tmp_path / "out", formats="labelme")) == 3
    model = unite.load(tiny_run)
    for number, page in enumerate(pages):
        written = np.load(tmp_path / f"out/normal/stack/{number:04d}.npy")
        assert (written == model.predict(page)["normal"]).all()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_cocos_library_sees_the_holes(tmp_path):
    noise = np.random.default_rng(0).normal(size=(200, 300))
    mask = (ndimage.gaussian_filter(noise, 5) < 0.04).astype("B")
    assert (ndimage.binary_fill_holes(mask) != mask).mean() > 0.1
    write_masks(tmp_path, "coco", ["background", "net"], {"a": (mask, mask)})
    export = COCO(tmp_path / COCO_FILE)
    shapes = export.loadAnns(export.getAnnIds(catIds=[2]))
    assert (sum(map(export.annToMask, shapes)) != mask).mean() < 0.015
    assert sum(shape["area"] for shape in shapes) == pytest.approx(mask.sum(), rel=0.002)


def test_normals_from_a_clouds_depth_are_its_planes():
    right, up = (np.arange(48) - 20) / 50, (22 - np.arange(40)[:, None]) / 60
    normal = np.array([0.36, -0.8, 0.48])
    depth = -2 / (normal[0] * right + normal[1] + normal[2] * up)
    assert np.abs(_normals_of(depth, (right, up)).T - normal).max() < 1e-3


def test_the_list_of_release_0_2_still_tells_predictions_from_photos(tiny_run, tmp_path):
    old = photos(photos(tmp_path, a=0) / "seg", a=1) / "a.png"
    (tmp_path / ".unite-predictions.json").write_text(json.dumps({"seg/a.png": old.stat().st_size}))
    assert unite.predict(tiny_run, tmp_path, tmp_path / "out") == [tmp_path / "a.png"]


def test_images_that_a_corrected_coco_file_lacks_do_not_count_as_done(
    tiny_run, tmp_path, monkeypatch
):
    out, predict = tmp_path / "out", pipeline.predict_image
    unite.predict(tiny_run, photos(tmp_path / "one", a=0), out, formats="coco")
    corrected = (out / COCO_FILE).read_text() + " "

    def correcting(*arguments):
        (out / COCO_FILE).write_text(corrected)
        return predict(*arguments)

    monkeypatch.setattr(pipeline, "predict_image", correcting)
    for _ in range(2):
        with pytest.raises(unite.UserError, match="no images are added"):
            unite.predict(tiny_run, photos(tmp_path / "two", b=1), out, formats="coco")
    (out / "coco/images/default/a.png").unlink()
    assert unite.predict(tiny_run, tmp_path / "one", out, formats="coco")
    assert (out / COCO_FILE).read_text() == corrected


def test_a_correction_that_is_saved_while_its_image_waits_stays(tiny_run, tmp_path, monkeypatch):
    batch, out, predict = photos(tmp_path / "in", a=0), tmp_path / "out", pipeline.predict_image
    unite.predict(tiny_run, batch, out, formats="labelme")
    label = out / "labelme/a.json"
    monkeypatch.setattr(
        pipeline, "predict_image", lambda *a: label.write_text("{}") and predict(*a)
    )
    unite.predict(tiny_run, batch, out, formats="labelme", overwrite=True)
    assert label.read_text() == "{}"


def test_an_earlier_copy_that_is_an_input_is_not_removed(tiny_run, tmp_path):
    out, new = tmp_path / "out", save(tmp_path / "new/a.jpg", frame(1)["image"])
    unite.predict(tiny_run, photos(tmp_path / "in", a=0), out, formats="labelme")
    (link := tmp_path / "new/b.png").symlink_to(out / "labelme/a.png")
    unite.predict(tiny_run, [link, new], out, formats="labelme", overwrite=True)
    assert link.exists()


def test_the_classes_of_a_releases_labelme_files_stay_listed(tmp_path):
    image = frame(0)["image"], np.ones((40, 48), np.uint8)
    write_masks(tmp_path, "labelme", ("background", "cat"), {"a": image})
    shutil.rmtree(tmp_path / ".unite-records")  # which the release did not write
    write_masks(tmp_path, "labelme", ("background", "dog"), {"b": image})
    assert (tmp_path / "labelme/class_names.txt").read_text() == "background\ncat\ndog\n"
    assert (tmp_path / "labelme/labels.txt").read_text().endswith("_background_\ncat\ndog\n")


TABLE = """
import numpy as np
from unite.plugins import Writer, register

@register("table")
class Table(Writer):
    summary_files = ("table.txt",)

    def files(self, name, source):
        return {"note": f"notes/{name}/note.txt"}

    def write(self, image, paths):
        paths["note"].write_text("")
        return np.float32(1)

    def summarise(self, records, folder):
        return [str(records)]
"""


def test_what_a_plugin_wrote_before_it_was_edited_is_not_mixed_in(tiny_run, tmp_path, no_plugins):
    one, two, out = photos(tmp_path / "one", a=0), photos(tmp_path / "two", b=1), tmp_path / "out"
    (plugin := tmp_path / "table.py").write_text(TABLE)
    options = ["--out", out, "--format", "table", "--set", f"PLUGINS={plugin}"]
    command("predict", tiny_run, one, *options)
    assert (out / "table.txt").read_text() == "{'a': 1.0}"
    no_plugins()
    plugin.write_text(TABLE.replace("(1)", "(20)"))
    assert "other code" in refusal("predict", tiny_run, one, *options)
    assert "leaves out 1 images" in command("predict", tiny_run, two, *options).stderr
    assert (out / "table.txt").read_text() == "{'b': 20.0}"


def test_a_users_file_in_a_later_frames_folder_is_not_replaced(tiny_run, tmp_path, no_plugins):
    (plugin := tmp_path / "table.py").write_text(TABLE)
    film(tmp_path / "clip.mov", [frame(index)["image"] for index in range(5)])
    (mine := tmp_path / "out/notes/clip/000001/note.txt").parent.mkdir(parents=True)
    mine.write_text("mine")
    options = ["--out", tmp_path / "out", "--format", "table", "--set", f"PLUGINS={plugin}"]
    assert "is yours" in refusal("predict", tiny_run, tmp_path / "clip.mov", *options)


def test_freed_memory_is_kept_only_for_small_images(tiny_run, tmp_path, monkeypatch):
    calls, batch = [], photos(tmp_path / "in", a=0)
    monkeypatch.setattr(pipeline, "reuse_freed_memory", calls.append)
    unite.predict(tiny_run, batch, tmp_path / "small")
    monkeypatch.setattr(pipeline, "_LARGE", 100)
    unite.predict(tiny_run, batch, tmp_path / "large")
    assert len(calls) == 1
