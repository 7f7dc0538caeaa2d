"""The table and the page, from folders whose runs have scores that the tests choose."""

import csv
import json
import math
import shutil
import subprocess
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy.stats import ttest_rel
from torch import nn

from tests.support.commands import refusal, unite
from unite.building import build
from unite.building.resolve import resolve
from unite.inference.evaluate import scoring
from unite.reports import assemble
from unite.settings.layers import Layer, flatten, plain
from unite.settings.schema import PER_TASK, SCHEMA, has
from unite.storage.checkpoint import STATE, Checkpoint, read_checkpoint
from unite.storage.selection import find_checkpoint
from unite.studies import comparison as comparing
from unite.studies.cost import count_flops
from unite.studies.table_files import write_tables
from unite.tasks import Task
from unite.utils.isolation import isolated
from unite.utils.parts import register

ODD = '=[a]* & 5% #1_$x$ {b} ~^\\ <i>|"`--é λ Δ 壁'
SINGLE = {"mIoU": [50.0, 52.0, 51.0], "mean": [20.0, 21.0, 19.0]}
BETTER = {"mIoU": [53.0, 55.2, 53.9], "mean": [20.5, 20.2, 19.1]}


class Folder:
    """Writes a study's folder. Each run is a model file with one run's record and new scores."""

    def __init__(self, path, record):
        self.path, self._record, self.rows, self.states, self.cfgs = path, record, {}, {}, {}

    def add(self, row, scores, alone=False, settings=None, states=(), changes=None, weights=False):
        stored = flatten(self._record["settings"]) | {k: [] for k in SCHEMA if has(k, PER_TASK)}
        by_seed = self.rows[row] = {}
        for part in ({"MTL.TASKS": [task]} for task in ("seg", "normal")) if alone else [{}]:
            cfg = resolve([Layer(stored | part | (settings or {}), "test")])
            self.cfgs.setdefault(row, []).append(cfg)
            tensors = build.network(cfg).state_dict() if weights else {}
            for seed in range(len(next(iter(scores.values())))):
                name, state = f"run{len(self.states)}", dict(states).get(seed, "finished")
                by_seed.setdefault(str(seed), []).append(name)
                self.states[name] = {"state": state, "reason": "It <b>broke</b>."}
                record = deepcopy(self._record) | {"settings": plain(cfg)}
                record["metrics"] |= {key: values[seed] for key, values in scores.items()}
                record["details"] = dict.fromkeys(cfg.MTL.TASKS, record["details"]["seg"])
                record["versions"] = {"torch": "2.5.0", "numpy": "2.1.0"}
                if state == "finished":
                    record |= (changes or {}).get(seed, {})
                    Checkpoint(self.path, tensors, record).save_model(self.path / name / STATE)
        return self

    def write(self, against="single"):
        seeds = sorted({int(seed) for by_seed in self.rows.values() for seed in by_seed})
        study = {"seeds": seeds, "against": against, "rows": self.rows, "runs": self.states}
        study["single"] = next((row for row, cfgs in self.cfgs.items() if len(cfgs) > 1), None)
        (self.path / "study.json").write_text(json.dumps(study))
        with isolated():
            self.comparison = write_tables(self.path)
        self.text = (self.path / "table.md").read_text()
        self.scores, self.differences = [*markdown_tables(self.text), {}][:2]
        with (self.path / "table.csv").open(encoding="utf-8-sig", newline="") as file:
            self.csv = {line["row"]: line for line in csv.DictReader(file)}
        return self


def markdown_tables(text):
    """Each table's cells by row and heading, as a Markdown parser reads them. Bold is <b>."""
    tables, in_cell = [], False
    for token in MarkdownIt().enable("table").parse(text):
        if token.type == "table_open":
            tables.append([])
        elif token.type == "tr_open":
            tables[-1].append([])
        elif in_cell:
            assert not any(child.type == "html_inline" for child in token.children)
            parts = ("<b>" if c.type == "strong_open" else c.content for c in token.children)
            tables[-1][-1].append("".join(parts))
        in_cell = token.type in ("th_open", "td_open")
    return [{line[0]: dict(zip(top, line, strict=True)) for line in rest} for top, *rest in tables]


@pytest.fixture(scope="module")
def record(tiny_run):
    return read_checkpoint(find_checkpoint(tiny_run)).record


@pytest.fixture
def folder(tmp_path, record, monkeypatch):
    # Building and counting networks takes most of a table's time, and `mixed` covers it.
    monkeypatch.setattr(comparing, "count_flops", lambda _: 10**9)
    no_network = SimpleNamespace(tasks=build.tasks, network=lambda _: nn.Linear(1, 1))
    monkeypatch.setattr(assemble, "build", no_network)
    return Folder(tmp_path, record)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, record):
    folder = Folder(tmp_path_factory.mktemp("study"), record)
    folder.add("single", SINGLE, alone=True, weights=True).add("better", BETTER, weights=True)
    folder.add(ODD, SINGLE | {"mIoU": [49, 0, 51.5]}, states={1: "diverged"}, weights=True)
    folder.add("1e-3", SINGLE, states=dict.fromkeys(range(3), "failed"))
    return folder.write()


MIOU, ANGLE, GAIN = "seg mIoU (%) ↑", "normal mean (°) ↓", "Δm (%) ↑"


def test_the_figures_are_numpys_and_scipys(mixed):
    single, better = ({key: np.array(v) for key, v in of.items()} for of in (SINGLE, BETTER))
    line, cells = mixed.csv["better"], mixed.scores["better"]
    assert list(cells)[4:] == [
        *(MIOU, "seg pixel acc. (%) ↑", ANGLE, "normal median (°) ↓"),
        *(f"normal ≤{angle}° (%) ↑" for angle in (11.25, 22.5, 30)),
        GAIN,
    ]
    assert (cells[MIOU], cells[ANGLE]) == ("<b>54.03 ± 1.11", "19.93 ± 0.74")
    assert mixed.differences["better"][MIOU] == "+3.03† [+2.65, +3.41]"
    assert mixed.scores["single"][GAIN].startswith("0.00 ± ")
    for title, key in (("seg_mIoU", "mIoU"), ("normal_mean", "mean")):
        ours = [float(line[title + end]) for end in ("", "_sd", "_low", "_high")]
        ends = ttest_rel(better[key], single[key]).confidence_interval()
        assert ours == pytest.approx([better[key].mean(), better[key].std(ddof=1), *ends])
    seg, normal = (better[key] / single[key].mean() for key in SINGLE)
    assert float(line["delta_m"]) == pytest.approx(50 * (seg - normal).mean())
    seg, normal = (50 * better[key] / single[key] for key in SINGLE)
    ends = ttest_rel(seg, normal).confidence_interval()
    assert [float(line["delta_m_low"]), float(line["delta_m_high"])] == pytest.approx(list(ends))
    assert mixed.differences["better"]["Seeds needed"] == line["delta_m_seeds_needed"]


def test_an_alone_row_costs_what_its_networks_do_together(mixed):
    line, cfgs = mixed.csv["single"], mixed.cfgs["single"]
    sizes = [p.numel() for cfg in cfgs for p in build.network(cfg).parameters()]
    assert (int(line["parameters"]), int(line["flops"])) == (
        sum(sizes),
        sum(map(count_flops, cfgs)),
    )
    assert "one 33×33 image, and a multiply-add counts as two" in mixed.text


def test_comparison_json_has_each_single_task_as_a_model(mixed):
    models = json.loads((mixed.path / "comparison.json").read_bytes())["models"]
    assert list(models) == ["seg", "normal", "better", ODD, "1e-3"]
    assert models["seg"]["metrics"] == {"mIoU": {"mean": 51, "sd": 1, "values": [50, 52, 51]}}
    assert models["seg"]["paired"] == {}
    assert list(models["better"]["paired"]) == ["mIoU", "mean", "delta_m"]
    assert models[ODD]["paired"]["mIoU"]["values"] == [-1, None, 0.5]


def test_runs_that_went_wrong_are_shown_and_names_stay_text(mixed):
    assert mixed.scores[ODD]["Seeds"] == "2 of 3 (1 diverged)"
    assert (mixed.scores[ODD][MIOU], mixed.differences[ODD]["Pairs"]) == ("50.25 ± 1.77", "2")
    assert mixed.differences[ODD][ANGLE] == "0.00 [no spread]"
    assert set(mixed.scores["1e-3"].values()) == {"1e-3", "0 of 3 (3 failed)", "n/a"}
    assert list(mixed.csv) == ["single", "better", f"'{ODD}", "'1e-3"]
    assert mixed.csv["'1e-3"]["seg_mIoU"] == ""
    assert mixed.csv[f"'{ODD}"]["note"] == "Seed 1: diverged."


@pytest.mark.parametrize(
    ("first", "second", "bold"),
    [
        ([48, 50.1, 49], [47, 49.1, 48], ["single"]),  # it beats every other row
        ([48, 50.1, 49], [47, 55, 48], []),  # but not this one
        ([48, 50.1, 49], [47], []),  # nor one with no interval
        ([52, 54.1, 53], [51, 53.1, 52], ["first"]),
        ([52, 54.1, 53], [70, 50, 52], []),  # the best is not clear, and the clear is not best
        ([52, 54, 53], [47, 49.1, 48], []),  # no spread
        ([52, 54.1, 53], [99, 99, math.nan], ["first"]),
    ],
)
def test_bold_needs_the_best_mean_and_an_interval_without_zero(folder, first, second, bold):
    for name, values in (("single", SINGLE["mIoU"]), ("first", first), ("second", second)):
        folder.add(name, {"mIoU": values, "mean": [100 - value for value in values]})
    scores = folder.write().scores
    for column in (MIOU, ANGLE):
        assert [name for name, cells in scores.items() if "<b>" in cells[column]] == bold
    assert (scores["second"][MIOU] == "NaN") == math.isnan(second[-1])


def test_rounding_hides_no_significant_difference(folder):
    folder.add("single", SINGLE).add("close", SINGLE | {"mIoU": [50.0004, 52.0005, 51.0003]})
    assert folder.write().scores["close"][MIOU] == "<b>51.0004 ± 1.0001"
    assert folder.differences["close"][MIOU] == "+0.0004† [+0.0002, +0.0006]"
    assert folder.scores["close"][ANGLE] == "20.00 ± 1.00"


def test_one_seed_has_no_spread(folder):
    folder.add("single", {"mIoU": [50.0]}).add("other", {"mIoU": [60.0]}).write()
    assert folder.scores["other"][MIOU] == "60.00"
    cells = folder.differences["other"]
    assert (cells[MIOU], cells[GAIN], cells["Seeds needed"]) == ("+10.00", "+10.00", "n/a")


def test_delta_m_stays_with_the_single_tasks_whichever_row_is_compared_with(folder):
    folder.add("better", BETTER).add("single", SINGLE, alone=True).write(against="better")
    gain = float(folder.csv["better"]["delta_m"])
    assert gain == pytest.approx(50 * (np.mean(BETTER["mIoU"]) / 51 - np.mean(BETTER["mean"]) / 20))
    assert float(folder.csv["single"]["delta_m_diff"]) == pytest.approx(-gain)


def test_rows_with_other_tasks_and_a_plug_ins_metrics(folder, no_plugins):
    @register("glare")
    class Glare(Task):
        n_outputs, metric_names = 1, ("glare_error", "glare_hits")
        pixel_losses = predict = None

    scores = {"mIoU": [51, 53.5, 52], "glare_error": [1e-3, 2e-3, 3e-3], "glare_hits": [1, 2, 3]}
    folder.add("single", SINGLE, settings=(own := {"DATASET_NAME": "folder"}))
    folder.add("other", scores, settings=own | {"MTL.TASKS": ["seg", "glare"]})
    cells = folder.write().scores["other"]
    assert (cells[ANGLE], cells[GAIN]) == ("n/a", "n/a")
    assert cells["glare glare_error ↓"] == "0.00200 ± 0.00100"
    assert folder.scores["single"]["glare glare_hits ↓"] == "n/a"
    assert folder.differences["other"][MIOU].startswith("+1.17†")


def test_rows_that_are_not_alike_are_named(folder):
    elsewhere = {"validation_set": "5 images, other"}
    folder.add("single", SINGLE).add("nddr", BETTER, settings={"NORMAL_PROTOCOL": "nddr"})
    folder.add("moved", BETTER, changes=dict.fromkeys(range(3), elsewhere))
    folder.add("mirrored", BETTER, settings={"INFERENCE.MIRROR": True})
    newer = {"versions": {"torch": "2.6.0", "numpy": "2.1.0"}}
    folder.add("mixed", SINGLE, changes={0: newer, 1: elsewhere, 2: {"metrics": {}}}).write()
    assert list(folder.differences) == ["mirrored", "mixed"]
    for name in ("nddr ‡", "moved ‡"):
        assert (folder.scores[name][MIOU], folder.scores[name][GAIN]) == ("54.03 ± 1.11", "n/a")
    assert folder.scores["mixed"]["Seeds"] == "1 of 3 (1 on other data, 1 unfinished)"
    for words in ("is geometric and nddr", "(5 images, other)", "differ in INFERENCE.MIRROR"):
        assert words in folder.text
    assert "of torch" in folder.text
    assert "of NumPy" not in folder.text
    assert "2.6.0 in mixed" in (folder.path / "table.tex").read_text()


def test_a_study_whose_runs_are_lost_still_has_a_table_and_a_page(folder):
    folder.add("single", {"mIoU": [50.0]}).add("other", {"mIoU": [60.0]})
    shutil.rmtree(folder.path / "run0")
    assert folder.write().scores["single"]["Seeds"] == "0 of 1 (1 unreadable)"
    assert (folder.scores["other"][MIOU], folder.differences) == ("60.00", {})
    shutil.rmtree(folder.path / "run1")
    assert "No row has scores" in folder.write().text
    unite("report", folder.path, "--out", page := folder.path / "page.html")
    assert "No row has a finished run" in page.read_text()
    (folder.path / "study.json").write_text("{}")
    assert "study.json is damaged" in refusal("report", folder.path, "--out", page)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
@pytest.mark.slow("twocolumn")
@pytest.mark.parametrize("columns", ["onecolumn", "twocolumn"])
def test_the_latex_compiles_and_fits_the_page(mixed, tmp_path, columns):
    shutil.copy(mixed.path / "table.tex", tmp_path)
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass[{columns}]{{article}}\usepackage{{booktabs, graphicx}}"
        r"\begin{document}Text.\input{table}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    for fault in ("Overfull", "Missing character", "too large"):
        assert fault not in (tmp_path / "paper.log").read_text()


def test_the_latex_is_ascii_with_names_escaped(mixed):
    text = (mixed.path / "table.tex").read_text("ascii")
    assert r"={[}a{]}{*} \& 5\% \#1\_\$x\$ \{b\} \textasciitilde{}" in text
    assert r"-{}-\'{e} $\lambda$ $\Delta$ {[}U+58C1{]} & 2 of 3 & " in text
    assert r"\textbf{\boldmath 54.03}" in text


def test_the_page_has_the_table_the_curves_and_every_rows_pictures(mixed, page, monkeypatch):
    monkeypatch.setattr(scoring.Evaluator, "update_from", None)  # nothing is scored again
    result = unite("report", mixed.path, "--out", file := mixed.path / "page.html")
    assert f"Δm of better: {float(mixed.csv['better']['delta_m']):+.2f}%" in result.stdout
    page.goto(file.as_uri())
    assert page.locator("#scores tr > th:first-child").all_text_contents()[2:] == list(mixed.scores)
    assert page.locator("#scores .best").first.text_content() == "54.03 ± 1.11"
    assert "It <b>broke</b>." in page.locator(".left-out").first.text_content()
    assert page.locator(".charts img").count() == 6
    titles = page.locator(".strip figcaption b").all_text_contents()
    assert titles == ["input", "label", "single", "better", ODD] * 2 * 3
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    strip = page.locator(".strip").last.locator("img")
    assert len(set(strip.evaluate_all("images => images.map(image => image.src)"))) == 5


def test_without_the_data_the_page_has_all_but_the_pictures(folder):
    gone = {"DATASET_NAME": "nyud", "DATASET_DIR": str(folder.path / "gone")}
    folder.add("single", SINGLE, settings=gone, weights=True).write()
    unite(*(command := ["report", folder.path, "--out", folder.path / "page.html"]))
    text = (folder.path / "page.html").read_text()
    assert all(words in text for words in ("51.00", "mIoU, validation", "There are no pictures"))
    assert "wrong" in refusal(*command, "--set", f"DATASET_DIR={folder.path / 'wrong'}")
    assert "by itself" in refusal(*command, "--best")
