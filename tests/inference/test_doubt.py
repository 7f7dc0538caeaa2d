"""Unfamiliar and blank images are named, and the page of results lists doubtful images first."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import unite
from unite.data.sources.photos import NEUTRAL
from unite.inference.doubt import doubt_of
from unite.inference.familiarity import Familiarity, TrainingFeatures
from unite.inference.objects import ObjectTable
from unite.inference.predict import arrays, parts, pipeline, rasters
from unite.inference.predict.files import predict_files
from unite.inference.predict.flags import Flag, tell_flags
from unite.inference.predict.images import predict_image
from unite.inference.results_page import Listed, results_page, size_bin
from unite.inference.trained import load_trained
from unite.inference.writers.video import VideoWriter
from unite.measuring.tables import read_rows
from unite.modules.descriptors import as_texts, described_map, described_stage, descriptors
from unite.settings.layers import Layer
from unite.storage.selection import find_checkpoint

CPU, SIDE = torch.device("cpu"), 33
GREEN, RED = (40, 160, 60), (220, 30, 200)


def texture(seed, colour=GREEN, size=(SIDE, SIDE)):
    noise = np.random.default_rng(seed).integers(-30, 30, (*size, 3))
    return (noise + colour).astype(np.uint8)


def batch(*images):
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def knowing_green(run, **settings):
    """The run's model, as if it had been trained on green textures."""
    trained = load_trained(find_checkpoint(run), CPU, [Layer(settings, "test")])
    shades = np.random.default_rng(0).integers(-6, 7, (20, 3)) + GREEN
    with torch.no_grad():
        maps = described_map(trained.predictor.net, batch(*map(texture, range(100, 120), shades)))
    return replace(trained, record=trained.record | {"features": as_texts(descriptors(maps))})


@pytest.fixture(scope="module")
def trained(tiny_run):
    return knowing_green(tiny_run)


def verdict(features, vector):
    row = np.array([[0, 0, 9, 9, 1, 99, 99, *vector]], np.float32)
    return features.judge(row).verdict


@pytest.mark.parametrize("seed", range(5))
def test_each_kind_of_training_image_is_familiar_and_no_other(seed):
    generator = torch.Generator().manual_seed(seed)
    kinds = 8 * F.normalize(torch.randn(4, 64, generator=generator), dim=1)

    def like(numbers):
        noise = torch.randn(len(numbers), 64, generator=generator)
        return F.normalize(kinds[numbers] + 0.3 * noise, dim=1)

    features = TrainingFeatures(as_texts(like([0, 0, 1] * 20 + [2])))
    assert [verdict(features, v) for v in like([0, 1, 2] * 40)].count("familiar") > 0.95 * 120
    assert {verdict(features, v) for v in like([3] * 30)} == {"unfamiliar"}
    assert verdict(features, [np.nan] * 64) == "unfamiliar"
    assert verdict(TrainingFeatures(as_texts(like([0] * 3))), like([0])[0]) == "not checked"


def test_descriptors_come_from_the_forward_pass_of_each_thread(tiny_run):
    model = knowing_green(tiny_run, **{"INFERENCE.MIRROR": True, "INFERENCE.SCALES": [1.5, 1.0]})
    net, calls = model.predictor.net, []
    images = batch(*(texture(n, (30 + 20 * n, 160, 60)) for n in range(8)))
    with torch.no_grad():
        expected = descriptors(described_map(net, images))
    stage = net.first_trunk().stages[described_stage(net)]
    stage.register_forward_hook(lambda *_: calls.append(1))

    def descriptor(image):
        predict_image(predictor := model.predictor.summarising(), model.tasks, image, CPU)
        return model.training_features.judge_seen(predictor).descriptor

    with ThreadPoolExecutor(2) as threads:
        np.testing.assert_allclose([*threads.map(descriptor, images)], expected, atol=1e-5)
    assert len(calls) == 8 * 4


def test_a_model_says_what_an_image_is(trained, tiny_run, caplog):
    model, older = unite.Model(trained), unite.load(tiny_run)
    with_gap = texture(2)
    with_gap[:, :10] = NEUTRAL
    faint = np.zeros((SIDE, SIDE, 3), np.uint8)
    faint[8:14, 8:14] = 12
    dark_noise = np.random.default_rng(0).integers(0, 5, (SIDE, SIDE, 3), np.uint8)
    cases = [(texture(1), "familiar"), (texture(1, RED), "unfamiliar"), (faint, "unfamiliar")]
    cases += [(dark_noise, "blank"), (255 + 0 * faint, "blank")]
    for image, expected in cases:
        result = model.predict(image, doubt=True)
        assert (result["familiarity"], result["doubt"] == 1) == (expected, expected != "familiar")
        assert "seg_confidence" not in result
        unchecked = older.predict(image, doubt=True)
        assert unchecked["familiarity"] == ("blank" if expected == "blank" else "not checked")
        assert np.isnan(unchecked["novelty"])
    whole, part = (model.predict(x, doubt=True)["descriptor"] for x in (texture(2), with_gap))
    assert whole @ part > 0.99
    assert "Unlike" not in caplog.text
    for image in (texture(1), texture(1, RED), texture(2, RED)):
        assert model.predict(image).keys() == model.tasks.keys()
    assert caplog.text.count("Unlike any training image") == 1


@pytest.mark.parametrize(
    ("brightness", "expected"),
    [([80, 95], "familiar"), ([150, 200], "unfamiliar"), ([20, 50], "unfamiliar")],
)
def test_another_light_is_unfamiliar_whatever_the_features(trained, brightness, expected):
    model = unite.Model(replace(trained, record=trained.record | {"brightness": brightness}))
    assert model.predict(texture(1), doubt=True)["familiarity"] == expected  # its mean is 86


def test_a_rare_class_counts_as_much_as_the_background(trained):
    classes, confidence = torch.zeros(100, 100, dtype=torch.uint8), torch.ones(100, 100)
    classes[0], confidence[0] = 1, 0.6
    classes[99], confidence[99] = 255, 0
    halves = [{"seg": classes[r], "seg_confidence": confidence[r]} for r in np.s_[:50, 50:]]
    tasks, objects = trained.tasks, {"instances": ObjectTable(np.zeros(2), np.array([0.5, 0.7]))}
    assert doubt_of(halves, tasks, {}, Familiarity()) == pytest.approx(0.2)
    assert doubt_of(halves, tasks, objects, Familiarity()) == pytest.approx(0.3)
    assert doubt_of(halves, tasks, {}, Familiarity(unfamiliar_share=0.25)) == pytest.approx(0.4)


def test_a_part_of_a_raster_is_unfamiliar(trained, tiny_run, tmp_path, monkeypatch, caplog):
    pixels = texture(0, size=(100, 130))
    pixels[70:, 100:] = texture(1, RED, (30, 30))
    Image.fromarray(pixels).save(path := tmp_path / "field.png")
    for module in (pipeline, arrays):
        monkeypatch.setattr(module, "raster_scale", lambda *_: (1.0, 1.0))
    whole = unite.Model(trained).predict(path, doubt=True)
    monkeypatch.setattr(parts, "_MOST_WHOLE", 0)
    monkeypatch.setattr(rasters, "TILE", 48)
    monkeypatch.setattr(rasters, "_WIDEST_LANE", 96)
    in_parts = unite.Model(trained).predict(path, doubt=True)
    assert whole["familiarity"] == in_parts["familiarity"] == "partly unfamiliar"
    np.testing.assert_allclose(whole["descriptor"], in_parts["descriptor"], atol=1e-5)
    predict_files(trained, find_checkpoint(tiny_run), [path], tmp_path / "out", formats=["csv"])
    row = next(read_rows(tmp_path / "out/images.csv"))
    assert row["unfamiliar_share"] in (3 / 20, 4 / 20)  # the fourth window has 7×5 red pixels
    assert row["doubt"] == pytest.approx(whole["doubt"], abs=0.01)
    assert "In part unlike any training image" in caplog.text


def test_a_small_raster_is_described_without_its_padding(trained):
    def judged(side):
        predictor = trained.predictor.zoomed((1, 1), (48, 48), (48, 48)).summarising()
        predict_image(predictor, trained.tasks, image[0, :, :side, :side], CPU)
        return trained.training_features.judge_seen(predictor)

    image = batch(texture(0, size=(40, 40)))
    with torch.no_grad():
        expected = descriptors(described_map(trained.predictor.net, image))[0]
    np.testing.assert_allclose(judged(40).descriptor, expected, atol=1e-6)
    assert judged(33).verdict == "not checked"


def test_runs_of_frames_are_named_together(caplog):
    frames = [Flag("blank", "a.mp4", number) for number in (7, 0, 2, 1, 9, 10)]
    tell_flags([*frames, Flag("blank", "b.png"), *(Flag("unfamiliar", f"{n}") for n in range(60))])
    blank, unfamiliar = caplog.messages
    assert blank.endswith("a.mp4 (frames 0 to 2), a.mp4 (frame 7), a.mp4 (frames 9 to 10), b.png.")
    assert "and 10 more" in unfamiliar


def test_predict_names_images_and_frames_with_no_format(trained, tiny_run, tmp_path, caplog):
    pytest.importorskip("av")
    Image.fromarray(texture(1)).save(tmp_path / "usual.png")
    Image.fromarray(texture(1, RED)).save(tmp_path / "odd.png")
    with closing(VideoWriter(tmp_path / "clip.mp4", Fraction(10))) as video:
        for number in range(2):
            video.write(number / 10, np.zeros((34, 34, 3), np.uint8))
    checkpoint = find_checkpoint(tiny_run)
    caplog.set_level("INFO", "unite")
    predict_files(trained, checkpoint, [tmp_path], tmp_path / "out")
    assert "odd.png" in caplog.text
    assert "clip.mp4 (frames 0 to 1)" in caplog.text
    assert "usual.png" not in caplog.text
    assert "not checked" not in caplog.text
    unite.predict(tiny_run, tmp_path / "odd.png", tmp_path / "older")
    assert "not checked" in caplog.text


def test_the_page_ranks_images_and_links_any_name(trained, tiny_run, tmp_path, page):
    odd = ["a#b?c%41 é.png", "<img src=x onerror=alert(1)>.png", "javascript:x\\&'\".png"]
    (photos := tmp_path / "photos").mkdir()
    for number, name in enumerate(odd):
        Image.fromarray(texture(number)).save(photos / name)
    Image.fromarray(texture(0, RED)).save(photos / "z.png")
    predict_files(trained, find_checkpoint(tiny_run), [photos], tmp_path / "out", formats=["csv"])
    unite.measure(tmp_path / "out", out=tmp_path / "again", settings={"PIXEL_SIZE": "2mm"})
    for out in (tmp_path / "out", tmp_path / "again"):
        doubts = {row["image"]: row["doubt"] for row in read_rows(out / "images.csv")}
        page.goto((out / "index.html").as_uri())
        names = page.locator("#cards b").all_text_contents()
        assert sorted(names) == sorted([*odd, "z.png"])
        assert names[0] == "z.png"
        assert [doubts[name] for name in names] == sorted(doubts.values(), reverse=True)
        assert page.locator("#cards .worse").all_text_contents() == ["Unfamiliar. "]
        widths = page.evaluate(
            """Promise.all([...document.querySelectorAll("#cards a")]
                .flatMap(link => [link.href, link.firstChild.src])
                .map(src => Object.assign(new Image(), {src}))
                .map(image => image.decode().then(() => image.naturalWidth)))"""
        )
        assert len(widths) == 8
        assert min(widths) > 0


def test_the_page_counts_every_size_and_shows_a_page_of_images_at_a_time(tmp_path, page):
    areas = np.random.default_rng(0).lognormal(3, 1, 100)
    base = {"class": "</script>", "share": 0.1, "count": 1, "unit": "mm", "area_unit": "mm²"}
    rows = [base | {"image": f"{n}.png", "area": area} for n, area in enumerate(areas)]
    images = [Listed([row], None, [(*size_bin(row), 1)]) for row in rows]
    total = rows[0] | {"images": 100, "count_low": 90.2, "count_high": 111}
    text = results_page(images, [total], tmp_path, ["images.csv"])
    (tmp_path / "index.html").write_text(text, encoding="utf-8")
    page.set_viewport_size({"width": 340, "height": 600})
    page.goto((tmp_path / "index.html").as_uri())
    assert "90 to 111" in page.inner_text("#totals")
    titles = page.locator(".bars span").evaluate_all("bars => bars.map(bar => bar.title)")
    bars = np.array([title.replace(" to", "").replace(":", "").split() for title in titles], float)
    counts, _ = np.histogram(areas, [*bars[:, 0], bars[-1, 1]])
    assert bars[:, 2].sum() == 100
    assert np.abs(counts - bars[:, 2]).max() <= 1  # since the titles are rounded
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    page.click("#next")
    assert page.locator("#cards b").all_text_contents() == [f"{n}.png" for n in range(48, 96)]
    page.fill("#search", "99.P")
    assert page.locator("#cards b").all_text_contents() == ["99.png"]
