import json
import re
import shutil

import numpy as np
import pytest
import torch

from tests.support.commands import CONST, TINY, metrics, refusal, sets, unite
from tests.support.datasets import frame, save, settings, write_folder
from tests.support.models import network
from unite.inference.trained import load_trained
from unite.reports import assemble, charts
from unite.reports.examples import Examples
from unite.reports.fusion import fusion_inputs, influence
from unite.storage.selection import find_checkpoint

HOSTILE = ["<script>alert(1)</script>", "a & b", 'say "hi"', "$\\x$", "it's", "{{ 7 * 7 }} 壁"]
JOINT = 'joint <img src=x> & "co"'
TASKS = ("seg", "normal", "depth")


def train(root, run, tasks=TASKS, **more):
    unite(
        "train",
        CONST,
        "--out",
        run,
        "--epochs",
        2,
        *TINY,
        *sets(settings(root, "folder", tasks, **more)),
    )
    return run


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    root = write_folder(folder / "set", [(40, 48)] * 7)
    (root / "class_names.txt").write_text("\n".join(HOSTILE), encoding="utf-8")
    for path in list(root.glob("val/*/*")):
        path.rename(path.with_stem(f"<b>&{path.stem}"))
    train(root, folder / JOINT)
    train(root, folder / "stitched", MODEL__FUSION="cross-stitch", MTL__WEIGHTING="dwa")
    for task in TASKS:
        train(root, folder / task, [task])
    return folder


@pytest.fixture
def no_drawing(monkeypatch):
    """Leaves out the charts and the pictures, which take most of a small report's time."""
    monkeypatch.setattr(charts, "_chart", lambda *_: "data:,")
    monkeypatch.setattr(assemble, "_examples", lambda *_: Examples())


def baselines(folder, tasks=TASKS):
    return [word for task in tasks for word in ("--baseline", folder / task)]


def table(page, name):
    rows = page.locator(f"#{name} tr").evaluate_all(
        "r => r.map(x => [...x.cells].map(c => c.textContent))"
    )
    return {row[0]: row[1:] for row in rows}


def test_the_page_in_a_browser(runs, tmp_path, page):
    out, events = tmp_path / "report.html", []
    printed = unite(
        "report", runs / JOINT, runs / "stitched", *baselines(runs), "--out", out
    ).stdout
    page.on("request", lambda request: events.append(request.url))
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, lambda event: events.append(str(event)))
    page.goto(out.as_uri())
    assert [event for event in events if not event.startswith("data:")] == [out.as_uri()]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    assert page.inner_text("h1") == f"{JOINT}, stitched"
    assert list(table(page, "classes"))[2:] == HOSTILE
    assert page.locator("script").count() == 0
    assert "val/images/<b>&10" in page.inner_text("body")
    assert table(page, "differing")["MODEL.FUSION"][:2] == ["unite", "cross-stitch"]
    assert "Every run trained on the same 7 images" in page.inner_text("#training-data")
    assert "BASE_LR" not in table(page, "differing")
    assert page.locator(".attention img").count() == 6 * 5
    for chart in ("dashed, at the start", "turned upside down"):
        assert page.locator(f"img[alt$='{chart}']").count() == 2
    assert page.locator("img[alt=error]").count() == 2 * 3 * 6
    assert page.locator("img[alt^='seg_weight'], img[alt^='% of pixels']").count() == 3

    captions = page.locator("details:not(.changed) p.caption").all_text_contents()[:18]
    errors = np.reshape([float(re.search(r": ([\d.]+)", text)[1]) for text in captions], (3, 6))
    assert (np.diff(errors) >= 0).all()

    assert page.locator("h2").first.inner_text() == f"stitched against {JOINT}"
    assert page.evaluate("document.documentElement.scrollHeight") < 6000
    both = json.loads(
        unite("evaluate", runs / JOINT, runs / "stitched", "--per-frame", "--json").stdout
    )
    (gaps,) = json.loads(unite("evaluate", runs / JOINT, runs / "stitched", "--json").stdout)[
        "differences"
    ].values()
    assert [row.split("\t")[:4] for row in page.locator(".verdicts tr").all_inner_texts()[1:]] == [
        [
            key,
            gap["verdict"],
            f"{gap['difference']:+.3g}",
            f"{gap['low']:+.3g} to {gap['high']:+.3g}",
        ]
        for key, gap in gaps.items()
    ]
    before, after = (run["frames"] for run in both["runs"].values())
    gains = {name: after[name]["pixel_acc"] - before[name]["pixel_acc"] for name in before}
    shown = page.locator(".changed[open] .caption").all_inner_texts()
    assert max(gains, key=lambda name: abs(gains[name])) in " ".join(shown)

    label = page.locator("figure:has(img[alt=label])").first
    assert label.inner_text() == "label"
    label.click()
    assert label.bounding_box()["width"] > 1000
    assert all(part in label.inner_text() for part in (shown[0].partition(" ")[2], HOSTILE[1]))
    page.keyboard.press("Escape")
    assert label.bounding_box()["width"] < 300

    joint, (seg, normal, depth) = metrics(runs / JOINT), (metrics(runs / t) for t in TASKS)
    gain = joint["mIoU"] / seg["mIoU"] - joint["mean"] / normal["mean"]
    gain = 100 * (gain - joint["depth_rmse"] / depth["depth_rmse"] + 1) / 3
    assert table(page, "gains")["Δm"][0] == f"{gain:+.2f}"
    assert f"Δm of {JOINT}: {gain:+.2f}%" in printed
    assert float(table(page, "results")["mean ↓ normal"][0]) == pytest.approx(
        joint["mean"], abs=0.01
    )


@torch.no_grad()
def test_the_best_and_worst_images_are_those_by_relative_error(runs):
    predictor = load_trained(find_checkpoint(runs / "depth"), torch.device("cpu")).predictor
    losses = []
    for maps in map(frame, range(100, 107)):
        output = predictor(torch.from_numpy(maps["image"]).permute(2, 0, 1)[None])["depth"][0, 0]
        losses.append(np.abs(output.numpy()[:-1] / maps["depth"][:-1] - 1).mean())
    details = json.loads((runs / "depth" / "details.json").read_text())["depth"]
    order = np.argsort(losses).tolist()
    assert (details["best"], details["worst"]) == (order[:3], order[::-1][:3])


def test_a_lone_checkpoint_without_its_data(runs, tmp_path):
    state = torch.load(find_checkpoint(runs / JOINT) / "state_dict.pth", weights_only=True)
    state["unite"]["settings"]["DATASET_DIR"] = str(tmp_path / "absent")
    torch.save(state, tmp_path / "state_dict.pth")
    assert "no pictures" in unite("report", tmp_path, "--out", tmp_path / "r.html").stderr
    text = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert all(part in text for part in ("Pictures need", "Confusion", "Angular error", "Stage 5"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"NORMAL_PROTOCOL": "nddr"}, "NORMAL_PROTOCOL is geometric and nddr"),
        ({"TEST__LIMIT": 2}, "TEST.LIMIT is 0 and 2"),
        ({"TRAIN__HOLDOUT": 0.3}, "TRAIN.HOLDOUT is"),
        ({"LABELS__DEPTH_UNIT": "cm"}, "the depth labels differ"),
        ({"INFERENCE__MIRROR": True}, "INFERENCE.MIRROR is False and True"),
        ({"image": "new.png"}, "the validation sets are (7 images"),
        ({"image": "<b>&100.png"}, "the validation sets are (7 images"),
    ],
)
@pytest.mark.slow("change1", "change2", "change5", "change6")
@pytest.mark.usefixtures("no_drawing")
def test_runs_that_were_scored_differently_are_scored_anew(runs, tmp_path, change, cause):
    root = shutil.copytree(runs / "set", tmp_path / "moved")
    if "image" in change:
        save(root / "val/images" / change.pop("image"), frame(50)["image"])
    other = train(root, tmp_path / "other", ["normal", "depth"], **change)
    report = ("report", runs / JOINT, other, "--out", tmp_path / "r.html")
    if "NORMAL_PROTOCOL" in change:
        assert cause in refusal(*report)
        return
    assert cause in unite(*report).stderr
    cells = re.search(r"depth_rmse <.*?<td.*?>(.*?)<.*?<td.*?>(.*?)<", report[-1].read_text(), re.S)
    if "TRAIN__HOLDOUT" in change:  # on which the first run trained
        val = json.loads(unite("evaluate", other, "--split", "val", "--json").stdout)
        expected = [metrics(runs / JOINT)["depth_rmse"], val["depth_rmse"]]
    else:
        own = {key.replace("__", "."): v for key, v in change.items() if "MIRROR" not in key}
        alone = unite("evaluate", runs / JOINT, *sets(own | {"DATASET_DIR": root}), "--json")
        expected = [json.loads(alone.stdout)["depth_rmse"], metrics(other)["depth_rmse"]]
    assert list(map(float, cells.groups())) == pytest.approx(expected, abs=0.006)


@pytest.mark.usefixtures("no_drawing")
def test_mistakes(runs, tmp_path):
    report = ("report", runs / JOINT, "--out", tmp_path / "r.html")
    assert "has the task normal, and no baseline" in refusal(*report, *baselines(runs, TASKS[:1]))
    assert "Δm leaves it out" in unite(*report, *baselines(runs, TASKS[:2])).stderr
    assert "one single-task run for each" in refusal(*report, "--baseline", runs / "stitched")
    assert "is not a folder" in refusal(*report, "--set", f"DATASET_DIR={tmp_path / 'absent'}")


def test_a_tasks_map_moves_only_as_far_as_it_takes_from_the_others():
    net = network("Mini", **{"MODEL.FUSION": "cross-stitch", "MODEL.RESIDUAL": True}).eval()
    net.fusions[2].weight.data[1] = torch.tensor([[1.0], [0.0]])  # normal becomes seg's map
    seen = []
    net.fusions[2].register_forward_pre_hook(lambda _, given: seen.append(given[0][0]))
    moved = influence(list(net.branches), fusion_inputs(net, 255 * torch.rand(1, 3, 65, 65)))
    expected = 100 * float((seen[0].flip(2) - seen[0]).norm() / seen[0].norm())
    still = dict.fromkeys(range(1, 6), 0)
    assert moved == {"seg": still, "normal": pytest.approx(still | {3: expected})}
