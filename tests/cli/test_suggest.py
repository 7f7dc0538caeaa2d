"""Choosing points to label."""

import csv
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import unite
from tests.support.commands import CONST, ROOT, refusal, sets
from tests.support.commands import unite as command
from tests.support.datasets import add_line, write_folder
from tests.support.labelling import COLOURS, SMALL, truth, write_photos
from unite.labelling import choosing, pool
from unite.labelling.curve import learning_curve
from unite.labelling.guesses import Examples, Guesser, ModelNames
from unite.training.feature_cache import FeatureCache

RECIPE = ROOT / "experiments/folder/dinov2.yaml"


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "data")


def suggest(root, count=6, run=None, **more):
    own = SMALL | {"DATASET_DIR": root} | more
    return unite.suggest(RECIPE, count=count, run=run, settings=own)


def answer(root, questions):
    new = not (root / "points.csv").exists()
    with (root / "points.csv").open("a", newline="") as file:
        rows = [[q["image"], q["x"], q["y"], truth(q["image"], q["x"])] for q in questions]
        csv.writer(file).writerows([["image", "x", "y", "class"]] * new + rows)


def test_the_loop_from_no_labels_to_a_run_and_on(photos, tmp_path, monkeypatch):
    cached = {"CACHE.ENABLED": True, "CACHE.DIR": tmp_path / "cache", "TRAIN.VIEWS": 1}
    first = suggest(photos, 24, **cached)
    assert first == suggest(photos, 24, **cached)
    assert {truth(q["image"], q["x"]) for q in first} == set(COLOURS)
    assert [q["classes"] for q in first] == [[]] * 24
    answer(photos, first)

    second = suggest(photos, 24, **cached)
    places = [(q["image"], q["x"], q["y"]) for q in (*first, *second)]
    assert len(set(places)) == 48
    assert sum(q["classes"][0] == truth(q["image"], q["x"]) for q in second) > 16

    own = SMALL | cached | {"DATASET_DIR": photos, "BASE_LR": 0.01}
    run = unite.train(RECIPE, tmp_path / "run", settings=own, batches=20, batch_size=4)
    (photos / "points.csv").unlink()  # so that only the run can know the classes
    computed, compute = [], FeatureCache._compute
    monkeypatch.setattr(FeatureCache, "_compute", lambda *a: computed.append(1) or compute(*a))
    third = suggest(photos, 24, run, **cached)
    assert len(computed) < 8
    model = unite.load(run)
    guesses = [model.predict(photos / q["image"])["seg"][q["y"], q["x"]] for q in third]
    names = [model.class_names[guess] for guess in guesses]
    assert sum(name == q["classes"][0] for q, name in zip(third, names, strict=True)) > 16

    shutil.rmtree(tmp_path / "cache")  # the run's own
    other = cached | {"CACHE.DIR": tmp_path / "other"}
    for changes in ({"CACHE.ENABLED": False}, {"CACHE.LIMIT_GB": 1e-9}, {}):
        suggest(photos, 6, run, **other | changes)
        assert not (tmp_path / "cache").exists()
        assert bool(list(tmp_path.glob("other/*/??/*"))) == (not changes)


def test_masks_teach_and_are_not_asked_about(tmp_path):
    root = write_folder(tmp_path / "data", [(97, 129)] * 3)
    given = sets(SMALL | {"DATASET_DIR": root})
    assert "labelled already" in refusal("suggest", RECIPE, *given)
    (root / "train/seg/1.png").unlink()
    result = command("suggest", RECIPE, "--count", 999, "--out", tmp_path / "q.json", *given)
    assert "leave only" in result.stderr
    assert (
        f"{len(json.loads((tmp_path / 'q.json').read_text()))} points in 1 images" in result.stdout
    )
    assert all(q["classes"] and q["image"] == "train/images/1.png" for q in suggest(root))


def test_what_it_cannot_work_on_is_refused(photos, tmp_path):
    assert "your data set's folder" in refusal("suggest", CONST)
    assert "run `unite label`" in refusal("suggest", photos, "--out", tmp_path / "q.html")
    (photos / "images/bad.png").write_text("no picture")
    with pytest.raises(unite.UserError, match=r"bad\.png cannot be read"):
        suggest(photos)
    assert len(suggest(photos, SKIP_BAD_FRAMES=True)) == 6
    add_line(photos / "points.csv", "x,y,z")
    with pytest.raises(unite.UserError, match=r"points\.csv is where the answers go"):
        suggest(photos)


def test_the_probe_is_scikit_learns_logistic_regression():
    classes = torch.arange(300) % 5 % 3
    features = torch.randn(300, 6) + torch.eye(6)[classes]
    weights = ((classes.bincount() + 1.0) ** -0.5)[classes].numpy()
    theirs = LogisticRegression(C=1 / 40, tol=1e-8).fit(features, classes, weights / weights.mean())
    ours = choosing.fit_probe(features, classes, 3)(features)
    assert np.abs(ours.numpy() - theirs.predict_proba(features)).max() < 2e-3


def test_it_asks_where_the_doubt_is_and_covers_that():
    groups = torch.arange(1200) % 6
    unit = choosing.directions(10 * torch.eye(8)[groups] + torch.randn(1200, 8))
    sure = torch.where(groups < 3, 0.999, 0.5)
    likelihoods = torch.stack([sure, 1 - sure], 1)
    chosen = choosing.choose(unit, likelihoods, 30, torch.Generator().manual_seed(0))
    assert (len(set(chosen.tolist())), set(groups[chosen].tolist())) == (30, {3, 4, 5})


def test_of_many_frames_it_looks_at_the_same_few_in_every_round():
    frames = SimpleNamespace(labelled=lambda _: {})
    members = [pool.Member(f"{n}.jpg", frames, n, True) for n in range(100_000)]
    first = [member.name for member in pool.chosen(members, (), 500)]
    second = {member.name for member in pool.chosen(members, {*first[::3], "7.jpg"}, 1000)}
    assert len(first) == len(second) == 1000
    assert second - set(first) == {"7.jpg"}


def test_a_round_with_little_time_asks_about_the_images_that_it_saw(photos):
    suggester = unite.api._suggester(photos, None, SMALL)
    first = suggester.next_round(50, (), seconds=0)
    assert (len(first), len({place.image for place in first})) == (6, 1)
    both = suggester.next_round(50, first, seconds=0)
    assert (len(set(both)), len({place.image for place in both[:2]})) == (12, 2)


def test_each_group_gets_a_choice_however_sure_and_alike_its_candidates_are():
    rng = torch.Generator().manual_seed(0)
    for n_groups in (1, 5, 10, 20):
        groups = torch.randint(-1, n_groups, [600], generator=rng)
        unit = choosing.directions(torch.randn(600, 8, generator=rng))
        sure = torch.where(groups < 0, 0.5, 1.0)
        chosen = choosing.choose(unit, torch.stack([sure, 1 - sure], 1), 10, rng, groups)
        assert len(set(groups[chosen].tolist()) - {-1}) == min(n_groups, 10)


@pytest.mark.parametrize(("is_own", "expected"), [(True, ["", "sky"]), (False, ["tabel", "sky"])])
def test_where_a_model_sees_a_renamed_class_the_guess_is_the_new_name(is_own, expected):
    names = ModelNames(["tabel", "SKY"], is_own)
    assert names.today(["table", "sky"]) == expected
    if not is_own:  # whose classes the data set need not have, so the user must merge them
        names.rename("tabel", "table")
    features = torch.eye(2).repeat(20, 1)
    examples = Examples(list(features.split(1)), ["table", "sky"] * 20, ["a"] * 40)
    guesser = Guesser(examples, names.today(examples.names))
    assert guesser.ranking(features[:1], torch.tensor([[0.9, 0.1]])) == ["table", "sky"]
    assert guesser.ranking(features[:1], torch.tensor([[0.0, 1.0]])) == ["sky", "table"]


def test_a_random_place_is_any_pixel_that_has_data():
    gaps, size = np.random.default_rng(0).random((3, 5)) < 0.4, torch.tensor([3, 5])
    places = pool.random_places(size, gaps, 9000, torch.Generator().manual_seed(0))
    counts = np.zeros((3, 5))
    np.add.at(counts, tuple((places * size).long().T.numpy()), 1)
    assert counts == pytest.approx(~gaps * 9000 / (~gaps).sum(), rel=0.12)


@pytest.mark.parametrize(
    ("n_classes", "n_answers", "trend"), [(2, 800, "level"), (100, 400, "rising"), (2, 100, "")]
)
def test_the_curve_tells_a_learned_subject_from_one_that_needs_more(n_classes, n_answers, trend):
    """Each class has a feature of its own, so a guess is right just if the class was taught."""
    rng = torch.Generator().manual_seed(0)
    classes = torch.randint(n_classes, [n_answers], generator=rng)
    features = 20 * torch.eye(n_classes)[classes]
    if not trend:
        features = torch.randn(n_answers, 8, generator=rng)
    images, drawn = [str(n % 4) for n in range(n_answers)], range(0, n_answers, 5)
    examples = Examples(list(features.split(1)), [str(n) for n in classes.tolist()], images)
    curve = learning_curve(examples, range(1, n_answers + 1), drawn)
    assert (curve.trend, curve.counts[-2:]) == (trend, [n_answers // 2, n_answers])
    for count, accuracy in zip(curve.counts, curve.accuracies, strict=True) if trend else ():
        taught = [classes[n] in classes[:count][torch.arange(count) % 4 != n % 4] for n in drawn]
        assert accuracy == pytest.approx(np.mean(taught))
