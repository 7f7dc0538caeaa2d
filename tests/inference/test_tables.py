"""`predict --format csv` and `measure`, with a model that reads its answers off the image."""

import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import rasterio
import tifffile
import torch
from PIL import Image

import unite
from tests.support import commands
from tests.support.datasets import TIMES, film, save
from tests.support.scenes import LEFT, TOP, box, write_map, write_shapes
from unite.inference.measure import subjects
from unite.inference.measure.intervals import interval_columns
from unite.inference.predict import parts, pipeline
from unite.inference.predict.files import predict_files
from unite.inference.trained import load_trained, model_path
from unite.inference.writers.review import COLUMNS
from unite.measuring import tables
from unite.measuring.options import Options
from unite.measuring.tables import read_rows
from unite.plugins import Callback, register
from unite.tasks.instances import Instances
from unite.tasks.seg import Seg
from unite.utils.isolation import isolated

NAMES = ["background", "=crate", "007", "absent"]
TABLES = ("images.csv", "objects.csv", "totals.csv")

OF_THE_MODEL = {*COLUMNS, *interval_columns([])}  # the columns that masks alone cannot give


def picture(shift=0):
    """Red is 50 times the class, and green the id. Two crates of 200 pixels touch."""
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[4:14, 4:24], pixels[14:24, 4:24] = (50, 1, 7), (50, 2, 9)
    pixels[30:40, 30 : 60 - shift] = (100, 3, 11)
    return pixels


def _read_off(predictor, tasks, image, device, confidence, valid):
    outputs = {}
    for name, task in tasks.items():
        if task.class_names:
            outputs[name] = (image[0] // 50).byte()
            outputs[f"{name}_confidence"] = torch.full(image.shape[1:], 0.8)
        else:
            outputs[name] = image[1].int()
            outputs[f"{name}_scores"] = torch.tensor([0.9, 0.7, 0.5])
    return outputs


@pytest.fixture(scope="module")
def loaded(tiny_run):
    with isolated():
        path = model_path(tiny_run, False, False)
        return load_trained(path, torch.device("cpu")), path


@pytest.fixture
def predict(loaded, tmp_path, monkeypatch):
    """Returns a function that predicts into tmp_path/out. The photos a and b are there."""
    monkeypatch.setattr(pipeline, "predict_image", _read_off)
    monkeypatch.chdir(tmp_path)
    for name, shift in (("a", 0), ("b", 10)):
        save(tmp_path / f"photos/{name}.png", picture(shift))

    @isolated()
    def run(*formats, inputs="photos", tasks=("seg",), size="", **more):
        made = {name: Seg(name, NAMES) for name in tasks if name != "instances"}
        if "instances" in tasks:
            made["instances"] = Instances("instances", segmentation=made.get("seg"))
        trained, out = replace(loaded[0], tasks=made), tmp_path / "out"
        options = Options({"PIXEL_SIZE": size} if size else {})
        predict_files(
            trained, loaded[1], [tmp_path / inputs], out, formats=formats, options=options, **more
        )
        return out

    return run


def read(path, *columns):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return [tuple(row[column] for column in columns) for row in csv.DictReader(file)]


def picked(rows, *columns):
    return [tuple(row[column] for column in columns) for row in rows]


def test_the_tables_have_every_class_and_region(predict):
    out = predict("csv", size="0.5mm")
    assert all((out / name).read_bytes().startswith(b"\xef\xbb\xbf") for name in TABLES)
    assert read(out / "images.csv", "image", "class", "area", "count", "area_unit")[:4] == [
        ("a.png", "background", "593", "", "mm²"),
        ("a.png", "'=crate", "100", "1", "mm²"),
        ("a.png", "'007", "75", "1", "mm²"),
        ("a.png", "absent", "0", "0", "mm²"),
    ]
    columns = ("image", "area", "x", "y", "mean_3", "confidence", "unit")
    assert read(out / "objects.csv", *columns)[::3] == [
        ("a.png", "100", "14", "14", "8", "0.8", "mm"),
        ("b.png", "50", "40", "35", "11", "0.8", "mm"),
    ]
    totals = read(out / "totals.csv", "images", "area", "share", "count")
    assert totals[2] == ("2", "125", f"{500 / (2 * 48 * 64):.6g}", "2")


def test_more_images_join_the_tables_and_another_size_leaves_no_stale_row(predict, caplog):
    predict("csv", inputs="photos/a.png")
    out = predict("csv", inputs="photos/b.png")
    assert read(out / "objects.csv", "image") == [("a.png",)] * 2 + [("b.png",)] * 2
    written = (out / "seg/a.png").stat().st_mtime_ns
    predict("csv", inputs="photos/a.png", size="2mm")
    assert read(out / "objects.csv", "image", "area") == [("a.png", "1600"), ("a.png", "1200")]
    assert "leaves out 1 images" in caplog.text
    assert (out / "seg/a.png").stat().st_mtime_ns == written
    predict("csv", size="2mm")
    (out / "seg/a.png").unlink()
    predict("csv", inputs="photos/b.png", size="2mm")
    assert read(out / "objects.csv", "image", "area") == [("b.png", "1600"), ("b.png", "800")]
    predict(inputs="photos/a.png")
    assert "lacks these predictions" in caplog.text


def test_frames_and_pages_get_rows_and_frames_no_masks(predict, tmp_path):
    film(tmp_path / "photos/clip.mov", [picture(shift) for shift in range(5)])
    tifffile.imwrite(tmp_path / "photos/1e5.tif", np.stack([picture(), picture(20)]))
    out = predict("csv")
    rows = read(out / "objects.csv", "image", "page", "frame", "time", "area")[1::2]
    assert rows[:2] == [("1e5.tif", "0", "", "", "300"), ("1e5.tif", "1", "", "", "100")]
    assert rows[4:] == [
        ("clip.mov", "", str(n), f"{time / 1000:g}", str(300 - 10 * n))
        for n, time in enumerate(TIMES)
    ]
    assert not (out / "seg/clip").exists()
    unite.measure(out, "again")
    assert (tmp_path / "again/objects.csv").read_bytes() == (out / "objects.csv").read_bytes()
    with pytest.raises(unite.UserError, match="no masks of the frames"):
        unite.measure(out, settings={"PIXEL_SIZE": "1mm"})
    predict(frames=True)
    in_mm = unite.measure(out, settings={"PIXEL_SIZE": "1mm"}).objects
    assert picked(in_mm, "frame", "time", "area", "mean_3")[-1] == (4, 0.24, 260, 11)
    assert set(picked(in_mm, "confidence")) == {(0.8,)}


@pytest.mark.parametrize(
    "tasks", [("seg",), ("seg", "instances"), ("instances",), ("seg", "parts")]
)
def test_measuring_the_masks_gives_what_the_format_does(predict, tmp_path, tasks):
    write_map(tmp_path / "photos/map.tif", picture())
    out = predict(*["confidence"][: "seg" in tasks], tasks=tasks)
    unite.measure(out, "measured")
    predict("csv", tasks=tasks)
    for name in TABLES:
        rows = [
            {k: v for k, v in row.items() if k not in OF_THE_MODEL} for row in read_rows(out / name)
        ]
        assert list(read_rows(tmp_path / "measured" / name)) == rows
    rows = read(out / "objects.csv", "image", "x", "y", "area")
    assert ("map.tif", str(LEFT + 22.5), str(TOP - 17.5), "75") in rows
    assert len(rows) == 3 * (3 if "instances" in tasks else 2 * len(tasks))
    if "parts" in tasks:
        assert set(read(out / "totals.csv", "task")) == {("seg",), ("parts",)}


def _correct_labelme(out):
    content = json.loads((path := out / "labelme/a.json").read_text())
    content["shapes"] = [shape for shape in content["shapes"] if shape["label"] != "007"]
    new = {"label": "moss", "shape_type": "rectangle", "points": [[40, 2], [49, 11]]}
    path.write_text(json.dumps(content | {"shapes": [*content["shapes"], new]}))


def _correct_coco(out):
    content = json.loads((path := out / "coco/annotations/instances_default.json").read_text())
    content["categories"].append({"id": 9, "name": "moss"})
    shape = next(a for a in content["annotations"] if (a["image_id"], a["category_id"]) == (1, 3))
    shape |= {"category_id": 9, "segmentation": [[40, 2, 50, 2, 50, 12, 40, 12]]}
    path.write_text(json.dumps(content, indent=1))


def _correct_geojson(out):
    content = json.loads((path := out / "geojson/a.geojson").read_text())
    shape = next(f for f in content["features"] if f["properties"]["class"] == "007")
    shape["properties"]["class"] = "moss"
    shape["geometry"]["coordinates"] = [[[40, 2], [50, 2], [50, 12], [40, 12], [40, 2]]]
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("tasks", [("seg",), ("seg", "instances")])
@pytest.mark.parametrize("correct", [_correct_labelme, _correct_coco, _correct_geojson])
def test_corrected_polygons_win(predict, correct, tasks, caplog):
    out = predict("csv", "labelme", "coco", "geojson", tasks=tasks)
    before = unite.measure(out)
    correct(out)
    after = unite.measure(out, out)
    of_a = {row["class"]: row for row in after.images if row["image"] == "a.png"}
    assert picked([of_a["007"], of_a["moss"]], "area", "count") == [(0, 0), (100, 1)]
    assert of_a["=crate"]["count"] == len(tasks)
    assert of_a["=crate"]["area"] == pytest.approx(400, rel=0.03)
    assert of_a["moss"]["corrected"] in caplog.text
    assert after.objects[-2:] == before.objects[-2:]
    of_b = {row["class"]: row for row in after.images if row["image"] == "b.png"}
    assert picked([of_b["007"], of_b["moss"]], "area", "corrected") == [(200, None), (0, None)]
    with pytest.raises(unite.UserError, match="may count your corrections"):
        predict("csv", tasks=tasks)


def test_a_corrected_geopackage_wins_in_strips(predict, tmp_path, monkeypatch):
    monkeypatch.setattr(subjects, "_TILE", 8)
    monkeypatch.setattr(subjects, "_STRIP_PIXELS", 200)
    write_map(tmp_path / "map.tif", picture())
    out = predict("gpkg", inputs="map.tif", tasks=("seg", "instances"))
    (out / "gpkg/map.gpkg").unlink()
    shapes = [box(1, 1, 6, 21), box(6, 1, 11, 21)]
    write_shapes(out / "gpkg/map.gpkg", shapes, **{"class": ["007", "007"]})
    assert picked(unite.measure(out).objects, "class", "area") == [("007", 100)] * 2


def test_a_corrected_mask_wins_also_in_colours_and_two_corrections_are_refused(predict):
    out = predict("csv", "labelme")
    painted = Image.open(out / "seg/a.png").convert("RGB")
    painted.paste(painted.getpixel((0, 0)), (30, 30, 45, 40))
    painted.save(out / "seg/a.png")
    row = unite.measure(out).images[2]
    assert picked([row], "class", "area", "corrected") == [("007", 150, "seg/a.png")]
    _correct_labelme(out)
    with pytest.raises(unite.UserError, match="corrected both"):
        unite.measure(out)


def test_an_erased_object_and_a_changed_class_count(predict):
    out = predict(tasks=("seg", "instances"))
    ids = np.array(Image.open(out / "instances/a.png"))
    save(out / "instances/a.png", np.where(ids == 1, 0, ids).astype(np.uint16))
    for table, old in ((out / "instances/a.csv", "3,'007"), (out / "instances/b.csv", "1,'=crate")):
        table.write_text(table.read_text().replace(old, f"{old[0]},absent"), "utf-8-sig")
    assert picked(unite.measure(out).objects, "image", "id", "class") == [
        ("a.png", 2, "=crate"),
        ("a.png", 3, "absent"),
        ("b.png", 1, "absent"),
        ("b.png", 2, "=crate"),
        ("b.png", 3, "007"),
    ]
    table.write_text(table.read_text().replace(",", ";"))
    with pytest.raises(unite.UserError, match="commas between"):
        unite.measure(out)


def test_masks_are_measured_without_their_photos_or_their_journal(predict, tmp_path, caplog):
    out = predict()
    shutil.rmtree(tmp_path / "photos")
    assert picked(unite.measure(out).objects, "image", "area")[0] == ("a.png", 400)
    assert "2 images have moved" in caplog.text
    (out / ".unite-predictions.jsonl").unlink()
    assert picked(unite.measure(out).totals, "class", "area")[2] == ("class_2", 500)
    named = unite.measure(out, settings={"CLASS_NAMES": NAMES})
    assert picked(named.totals, "class", "count")[::2] == [("background", None), ("007", 2)]
    assert "corrected" not in named.images[0]


def test_an_earlier_releases_folder_has_its_classes_from_its_polygons(predict, caplog):
    out = predict("labelme")
    lines = (journal := out / ".unite-predictions.jsonl").read_text().splitlines()
    journal.write_text("\n".join(line for line in lines if line.startswith("[")))
    _correct_labelme(out)
    assert picked(unite.measure(out).objects, "class")[2:] == [("=crate",), ("007",)]
    assert "labelme/a.json" in caplog.text
    assert "which images 2 of its masks" in caplog.text
    predict()
    assert unite.measure(out).objects[-1]["mean_3"] == 11


def test_no_table_of_the_users_is_replaced(predict, tmp_path):
    out = predict("csv")
    shutil.copytree(out, tmp_path / "other")
    with pytest.raises(unite.UserError, match="is of other images"):
        unite.measure("other", out)
    unite.measure(out, "tables")
    unite.measure(out, "tables", settings={"PIXEL_SIZE": "1cm"})
    for folder in (out, tmp_path / "tables"):
        (folder / "objects.csv").write_text("my notes")
        with pytest.raises(unite.UserError, match="is yours"):
            unite.measure(out, folder)
    with pytest.raises(unite.UserError, match="is yours"):
        predict("csv")
    assert (out / "objects.csv").read_text() == "my notes"
    unite.measure(out, out, overwrite=True)
    assert len(read(out / "objects.csv", "id")) == 4


def test_a_plug_in_of_another_role_may_be_called_csv(predict, no_plugins):
    @register("csv")
    class History(Callback):
        pass

    assert len(read(predict("csv") / "objects.csv", "id")) == 4


def test_too_many_rows_for_excel_are_told(predict, monkeypatch, caplog):
    monkeypatch.setattr(tables, "EXCEL_ROWS", 7)
    predict("csv")
    assert "images.csv has 8 rows" in caplog.text
    assert "objects.csv has" not in caplog.text


def test_a_raster_in_parts_has_the_areas_of_its_mask(tiny_run, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_MOST_WHOLE", 1000)
    pixels = np.tile(picture() + 20, (6, 1, 1))
    pixels[:50] = 0
    write_map(tmp_path / "map.tif", pixels, nodata=0)
    arguments = "--out", tmp_path / "out", "--format", "csv"
    printed = commands.unite("predict", tiny_run, tmp_path / "map.tif", *arguments).stdout
    with rasterio.open(tmp_path / "out/seg/map.tif") as file:
        counts = np.bincount(file.read(1).ravel())
    areas = [float(area) for (area,) in read(tmp_path / "out/images.csv", "area")]
    assert areas == (counts[: len(areas)] / 4).tolist()
    assert sum(areas) == (288 - 50) * 64 / 4
    assert f"{max(areas):,.0f} m²" in printed


def test_a_models_arrays_are_measured_as_the_model_measures(tiny_run):
    model = unite.load(tiny_run, settings={"PIXEL_SIZE": "2mm"})
    arrays, size = model.predict(picture(), confidence=True), {"PIXEL_SIZE": "2mm"}
    measured = unite.measure(arrays, class_names=model.class_names, image=picture(), settings=size)
    assert measured == model.measure(picture())
    areas = 4 * np.bincount(arrays["seg"].ravel(), minlength=len(model.class_names))
    assert [row["area"] for row in measured.totals] == areas.tolist()


def test_plain_arrays_are_measured_or_refused():
    classes, ids = picture()[..., 0] // 50, picture()[..., 1]
    assert picked(unite.measure(classes > 0).objects, "area") == [(400,), (300,)]
    assert picked(unite.measure({"instances": ids}).totals, "count") == [(None,), (3,)]
    both = unite.measure({"seg": classes, "instances": ids}, class_names=NAMES)
    assert picked(both.objects, "class") == [("=crate",), ("=crate",), ("007",)]
    for arguments, message in [
        ({"source": classes}, "Give class_names"),
        ({"source": classes, "class_names": NAMES[:2]}, "holds the value 2"),
        ({"source": picture(), "class_names": NAMES}, "H×W whole numbers"),
        ({"source": classes > 0, "image": picture()[1:]}, "at one size"),
        ({"source": {"depth": classes}}, "Give `seg` or `instances`"),
    ]:
        with pytest.raises(unite.UserError, match=message):
            unite.measure(**arguments)
