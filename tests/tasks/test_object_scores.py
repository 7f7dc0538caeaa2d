"""The scores of objects, against torchmetrics, pycocotools and cases that are counted by eye."""

import math
from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchmetrics.detection import PanopticQuality

from unite.tasks import Instances, Seg
from unite.tasks.evaluator import Evaluator
from unite.tasks.objects.average_precision import average_precisions, detections_of
from unite.tasks.objects.classes import ObjectClasses
from unite.tasks.objects.matching import MISTAKES, Matching

NAMES = ("background", "road", "car", "person", "bike")
COUNTABLE = ("car", "person", "bike")
seeds = st.integers(0, 10_000)


def random_image(rng, size=(28, 32)):
    """Return predicted and true ids, and both segmentations. Boxes overlap, shift and go void."""
    maps = predicted, true, predicted_seg, true_seg = np.zeros((4, *size), np.int32)
    for number in range(1, rng.integers(1, 14)):
        box, kind = np.r_[rng.integers(1, 22, 2), rng.integers(2, 9, 2)], rng.integers(2, 5)
        moved = box + rng.integers(-1, 2, 4) * (rng.random(4) < 0.5)
        guess = kind if rng.random() < 0.8 else rng.integers(2, 5)
        for ids, seg, (y, x, h, w), value in (
            (true, true_seg, box, kind),
            (predicted, predicted_seg, moved, guess),
        ):
            if rng.random() < 0.85:
                ids[y : y + h, x : x + w], seg[y : y + h, x : x + w] = 3 * number, value
    y, x = rng.integers(0, 24, 2)
    true[y : y + 9, x : x + 9] = -1
    return maps


def make_evaluator(n_images=1, **options):
    seg = Seg("seg", NAMES)
    tasks = {"instances": Instances("instances", COUNTABLE, segmentation=seg, **options)}
    return Evaluator(tasks | {"seg": seg}, {"instances": 1, "seg": 1}, n_images)


def update(evaluator, images, index=0):
    predicted, true, predicted_seg, true_seg = torch.from_numpy(np.stack(images, 1))
    evaluator.update_predictions(
        {"instances": predicted, "seg": predicted_seg.byte()},
        {"instances": true, "seg": true_seg.byte()},
        index,
    )


def figures(*images):
    update(evaluator := make_evaluator(), images)
    return evaluator.compute().details["instances"]["objects"]


def drawn(text):
    """Return one row of ids from a text, in which a dot is the background and # is void."""
    return np.array([[{".": 0, "#": -1}.get(sign, ord(sign)) for sign in text]], np.int32)


def of_one_class(predicted, true):
    return np.stack([predicted, true, 2 * (predicted > 0), 2 * (true > 0)]).astype(np.int32)


def from_torchmetrics(images, things):
    metric = PanopticQuality(things, {0}, return_sq_and_rq=True, return_per_class=True)
    for predicted, true, predicted_seg, true_seg in torch.from_numpy(np.stack(images)).long():
        target = torch.stack([true_seg.where(true >= 0, 99), true.clamp(min=0)], -1)
        metric.update(torch.stack([predicted_seg, predicted], -1)[None], target[None])
    rows = {number: metric.cat_id_to_continuous_id[number] for number in things}
    qualities, hits = 100 * metric.compute(), metric.true_positives
    return {
        number: {
            "PQ": pytest.approx(float(qualities[row, 0]), abs=1e-4),
            "F1": pytest.approx(float(qualities[row, 2]), abs=1e-4),
            "matched": hits[row],
            "true": hits[row] + metric.false_negatives[row],
            "predicted": hits[row] + metric.false_positives[row],
        }
        for number, row in rows.items()
        if hits[row] + metric.false_negatives[row] + metric.false_positives[row]
    }


@pytest.mark.parametrize("seed", range(6))
def test_all_objects_and_each_class_score_as_in_torchmetrics(seed):
    rng = np.random.default_rng(seed)
    images = [random_image(rng) for _ in range(6)]
    scores = figures(*images)
    by_class = {NAMES[n]: of for n, of in from_torchmetrics(images, {2, 3, 4}).items()}
    assert scores["classes"].keys() == by_class.keys()
    of_all = from_torchmetrics([of_one_class(*image[:2]) for image in images], {2})[2]
    for actual, expected in [
        (scores, of_all),
        *((scores["classes"][n], by_class[n]) for n in by_class),
    ]:
        assert {key: actual[key] for key in expected} == expected


@given(seeds, st.integers(1, 4))
def test_order_batches_and_slots_change_no_bit(seed, n_slots):
    rng = np.random.default_rng(seed)
    images = [random_image(rng) for _ in range(5)]
    update(whole := make_evaluator(ap=True), images)
    slots = [make_evaluator(5, ap=True) for _ in range(n_slots)]
    for index in rng.permutation(5):
        update(slots[rng.integers(n_slots)], [images[index]], index)
    slots[0].merge([slot.state() for slot in slots])
    expected, actual = whole.compute(), slots[0].compute()
    np.testing.assert_equal(actual.metrics, expected.metrics)
    np.testing.assert_equal(*(s.details["instances"]["objects"] for s in (actual, expected)))


def test_the_counts_errors_do_not_cancel_between_images():
    many, few = drawn("a.b.c.d"), drawn("a......")
    scores = figures(of_one_class(many, few), of_one_class(few, many))
    assert (scores["true"], scores["predicted"], scores["count_error"]) == (5, 5, 120)
    assert scores["PQ"] == scores["F1"] == 40


@pytest.mark.parametrize(
    ("predicted", "true", "mistakes", "wrong"),
    [
        ("bbb.aaa", "aaa.bbb", ".......", "......."),
        (".aaaa..", "aaaa...", ".......", "x...x.."),
        ("aaaaaa.", "aaabbb.", "111111.", "xxxxxx."),
        ("aaaaaa.", "aaaaab.", "111111.", ".....x."),
        ("aaabbb.", "aaaaaa.", "222222.", "xxxxxx."),
        ("aaaaab.", "aaaaaa.", "222222.", ".....x."),
        ("....aa.", "aa.....", "33..44.", "xx..xx."),
        ("aa.....", "aaaa...", "3333...", "xxxx..."),  # an IoU of just 0.5 is no match
        ("aaa.bb.", "##...#.", "....44.", "....x.."),  # only the first is mostly void
        ("aaaaa..", "###aa..", ".......", "......."),
        ("####aa.", "aa..bb.", "33.....", "xx....."),
    ],
)
def test_mistakes_are_named_and_placed(predicted, true, mistakes, wrong):
    matching = Matching(drawn(predicted), drawn(true))
    assert "".join(str(code or ".") for code in matching.mistake_map()[0]) == mistakes
    assert "".join(".x"[int(is_wrong)] for is_wrong in matching.wrong_pixels()[0]) == wrong


def test_mistakes_are_counted_in_true_objects_except_the_false_ones():
    predicted, true = drawn("aaaaaa.bbccdd...ee.ff.gg"), drawn("aabbcc.dddddd.e.......ff")
    scores = figures(of_one_class(predicted, true))
    assert [scores[key] for key in ("matched", *MISTAKES)] == [1, 3, 1, 1, 2]


def test_scores_are_nan_only_if_there_is_nothing_to_count():
    empty, one = drawn("...."), drawn("aa..")
    assert all(math.isnan(figures(of_one_class(empty, empty))[key]) for key in ("PQ", "F1"))
    scores = figures(of_one_class(one, empty))
    assert scores["PQ"] == scores["F1"] == 0
    assert math.isnan(scores["count_error"])
    assert figures(of_one_class(empty, one))["count_error"] == 100


def test_an_image_with_no_labels_of_classes_counts_only_for_all_objects():
    unlabelled = of_one_class(drawn("a.b."), drawn("a.b."))
    unlabelled[3] = 255
    scores = figures(unlabelled, of_one_class(drawn("a..."), drawn("a...")))
    assert scores["matched"] == 3
    assert {name: (of["true"], of["PQ"]) for name, of in scores["classes"].items()} == {
        "car": (1, 100)
    }


def test_validation_in_strips_takes_the_classes_from_the_predicted_segmentation():
    true = torch.zeros(1, 24, 30, dtype=torch.int32)
    true[0, 2:13, 2:13], true[0, 2:13, 13:24] = 1, 2
    labels = {"instances": true, "seg": torch.tensor([0, 2, 3]).byte()[true]}
    evaluator, guess = make_evaluator(ap=True), torch.tensor([0, 2, 4])[true]
    flows = evaluator.tasks["instances"].training_target(true)[:, :3]
    flows[:, 0] = 20 * flows[:, 0] - 10
    outputs = {"instances": flows, "seg": torch.eye(5)[guess].movedim(-1, 1)}
    halves = (slice(0, 7), slice(7, 24))
    strips = [(rows, {name: x[..., rows, :] for name, x in outputs.items()}) for rows in halves]
    evaluator.add(evaluator.count(strips, labels)[0])
    metrics, details = evaluator.compute()
    assert (metrics["PQ"], metrics["count_error"], metrics["AP"]) == (100, 0, 50)
    by_class = details["instances"]["objects"]["classes"]
    assert {name: of["F1"] for name, of in by_class.items()} == {"car": 100, "person": 0, "bike": 0}


def test_images_rank_by_the_share_of_their_objects_that_is_wrong():
    predicted = torch.from_numpy(np.stack([drawn(t) for t in ("aaa.....", "........", "aa......")]))
    true = torch.from_numpy(np.stack([drawn(t) for t in ("aaaa....", "........", "########")]))
    errors, pixels = Instances("instances").error_sums(predicted, true)
    assert (errors.tolist(), pixels.tolist()) == ([100, 0, 0], [4, 1, 0])


def from_pycocotools(images, scores):
    true, predicted = [], []
    for index, (image, of_image) in enumerate(zip(images, scores, strict=True)):
        for annotations, ids, seg in ((predicted, *image[::2]), (true, *image[1::2])):
            for number in np.unique(ids[ids != 0]):
                code = masks.encode(np.asfortranarray(ids == number, np.uint8))
                shape = {"image_id": index, "segmentation": code, "area": 1}
                shape |= {"iscrowd": int(number < 0), "score": of_image[number]}
                kinds = (2, 3, 4) if number < 0 else [seg[ids == number][0]]
                annotations += [shape | {"category_id": kind} for kind in kinds]
    sets = COCO(), COCO()
    for coco, annotations in zip(sets, (true, predicted), strict=True):
        coco.dataset = {
            "images": [{"id": index, "height": 28, "width": 32} for index in range(len(images))],
            "categories": [{"id": kind} for kind in (2, 3, 4)],
            "annotations": [shape | {"id": n} for n, shape in enumerate(annotations, 1)],
        }
        coco.createIndex()
    evaluation = COCOeval(*sets, "segm")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return 100 * evaluation.stats[:3]


@pytest.mark.parametrize("seed", range(6))
def test_average_precision_equals_that_of_pycocotools(seed):
    rng = np.random.default_rng(seed)
    images, scores = [random_image(rng) for _ in range(12)], rng.random((12, 128))
    halves = np.zeros((4, 28, 32), np.int32)  # each half of an object has an IoU of just 0.5
    halves[:, :1, :10] = of_one_class(drawn("aabb.cccc."), drawn("aaaa.bbcc."))
    images[0] = halves
    rule, rows, true_classes = ObjectClasses(NAMES, COUNTABLE), [], []
    for (predicted, true, predicted_seg, true_seg), of_image in zip(images, scores, strict=True):
        matching = Matching(predicted, true)
        guesses = rule.of(predicted, predicted_seg)[matching.predicted_ids - 1]
        true_classes.append(rule.of(true, true_seg)[matching.true_ids - 1])
        rows.append(
            detections_of(matching, of_image[matching.predicted_ids], guesses, true_classes[-1])
        )
    actual = average_precisions(np.concatenate(rows), np.bincount([*chain(*true_classes)]))
    assert list(actual.values()) == pytest.approx(from_pycocotools(images, scores), abs=1e-9)


@given(seeds)
def test_an_object_has_the_commonest_countable_class_also_when_counted_in_pieces(seed):
    rng, rule = np.random.default_rng(seed), ObjectClasses(NAMES, ["Bike", "car"])
    ids = rng.integers(-1, 20, (7, 9))
    seg = rng.choice(np.array([0, 1, 2, 3, 4, 255], np.uint8), ids.shape)
    expected = []
    for number in range(1, ids.max() + 1):
        cars, bikes = (np.sum(seg[ids == number] == kind) for kind in (2, 4))
        expected.append("bike" if bikes > cars else "car" if cars else "object")
    assert [rule.names[index] for index in rule.of(ids, seg)] == expected
    votes = np.hstack([rule.votes(ids[:3], seg[:3]), rule.votes(ids[3:], seg[3:])])
    np.testing.assert_array_equal(rule.elected(votes, ids.max()), rule.of(ids, seg))


@pytest.mark.parametrize(
    ("class_names", "expected"),
    [
        ((), ["object"]),
        (("Background", "cell"), ["cell"]),
        (("background", "cell", "dust"), ["cell", "dust", "object"]),
        (("object", "cell"), ["cell", "object"]),
    ],
)
def test_an_object_with_no_class_under_it_has_the_last_name(class_names, expected):
    rule = ObjectClasses(class_names)
    assert rule.names == expected
    assert rule.of(np.ones((2, 2), int), np.full((2, 2), 255)).tolist() == [len(expected) - 1]


def test_the_numbering_makes_no_disagreement_but_a_merge_does():
    task, ids = Instances("instances"), torch.from_numpy(drawn("aabb...c##"))[None]
    assert task.disagreement(ids.where(ids <= 0, 200 - ids), ids) == 0
    assert task.disagreement(torch.from_numpy(drawn("aaaa...c##"))[None], ids) == 40
