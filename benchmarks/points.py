"""python -m benchmarks.points NYUV2 --out FOLDER: what clicks buy, beside whole frames.

It lays NYUv2 out as a user's own folder, answers from the training masks, and trains the own-data
recipe. A question on a void pixel is skipped, and counts. The same command goes on where it ended.
"""

import argparse
import csv
import json
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

import unite
from unite.data.frames import Frames, hold_out
from unite.data.labels import ClassMap
from unite.data.layouts import nyud
from unite.data.points import table as points
from unite.utils.memory import own_the_process

_RECIPE = "experiments/folder/dinov2.yaml"
_ROUND = 500
_KIND = ClassMap(len(nyud.CLASS_NAMES))
# How many, of what, and whether points spread.
_ROWS = (
    (100, "whole frames", True),
    (2000, "chosen points", True),
    (2000, "chosen points", False),
    (2000, "random points", True),
    (50, "whole frames", True),
    (4000, "chosen points", True),
    (4000, "random points", True),
    (795, "whole frames", True),
)


class Bench:
    def __init__(self, root: Path, out: Path, settings: dict[str, Any], holdout: bool) -> None:
        self._root, self._out, self._settings = root.resolve(), out, settings
        self._train, self._val = (nyud.open_nyud(root, s, nyud.TASKS) for s in ("train", "val"))
        if holdout:
            self._train, self._val = hold_out(self._train, 0.2)

    def score(self, count: int, what: str, spread: bool, draw: int, steps: int) -> float:
        name = f"{count}-{what.split()[0]}{'' if spread else '-unspread'}-{draw}"
        if not (result := self._out / f"{name}.json").exists():
            rng, every = np.random.default_rng(draw), range(len(self._train))
            if what == "whole frames":
                data = self._laid_out(rng.permutation(every)[:count].tolist(), ["seg"], draw)
            else:
                data = self._laid_out(every, ["normal", "depth"], draw)
                rows = (
                    self._chosen(data, count, draw) if "chosen" in what else self._any(count, rng)
                )
                self._write(data, rows, draw)
            own = {"DATASET_DIR": data, "MTL.TASKS": ["seg"], "LABELS.SPREAD_POINTS": spread}
            shutil.rmtree(run := self._out / "run", ignore_errors=True)
            done = unite.train(self._recipe(steps), run, settings=self._settings | own, seed=draw)
            result.write_text(json.dumps(done.metrics))
        return json.loads(result.read_bytes())["mIoU"]

    def _recipe(self, steps: int) -> Path:
        """Every row trains for as long, and is scored once."""
        folder = Path(unite.__path__[0])
        kept = (folder / _RECIPE).read_text().partition("  max_length:")[0]
        kept = kept.replace("config: ", f"config: {folder}/")
        (path := self._out / "recipe.yaml").write_text(
            f"{kept}  max_length: {{batches: {steps}}}\n"
        )
        return path

    def _laid_out(self, chosen: Iterable[int], tasks: Sequence[str], draw: int) -> Path:
        shutil.rmtree(data := self._out / "data", ignore_errors=True)
        parts = ("train", self._train, chosen, tasks), ("val", self._val, None, ["seg"])
        for split, frames, indices, own in parts:
            for index in range(len(frames)) if indices is None else indices:
                files = {task: frames.labelled(index)[task] for task in own}
                for folder, name in (files | {"images": frames.name(index)}).items():
                    link = data / split / folder / _name(frames, index, draw)
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.with_suffix(Path(name).suffix).symlink_to(self._root / name)
        (data / "class_names.txt").write_text("\n".join(nyud.CLASS_NAMES))
        return data

    def _any(self, count: int, rng: np.random.Generator) -> list[list[int]]:
        height, width = self._train.source(0).size
        return rng.integers((len(self._train), width, height), size=(count, 3)).tolist()

    def _chosen(self, data: Path, count: int, draw: int) -> list[list[int]]:
        """A longer series of a draw goes on from its shorter one."""
        kept = self._out / f"questions-{draw}.json"
        rows = json.loads(kept.read_bytes()) if kept.exists() else []
        numbers = {_name(self._train, i, draw): i for i in range(len(self._train))}
        while len(rows) < count:
            self._write(data, rows, draw)
            own = self._settings | {"DATASET_DIR": data}
            asked = unite.suggest(_RECIPE, count=_ROUND, settings=own)
            rows += [[numbers[Path(q["image"]).name], q["x"], q["y"]] for q in asked]
            kept.write_text(json.dumps(rows))
        return rows[:count]

    def _write(self, data: Path, rows: Sequence[Sequence[int]], draw: int) -> None:
        names = dict(enumerate(nyud.CLASS_NAMES))
        with (data / points.FILE).open("w", newline="") as file:
            (writer := csv.writer(file)).writerow(points.COLUMNS)
            for index, x, y in rows:
                number = self._train.label(index, "seg", _KIND, None)[y, x]
                writer.writerow([_name(self._train, index, draw), x, y, names.get(number, "")])


def _name(frames: Frames, index: int, draw: int) -> str:
    """The choice of points follows from the names, so each draw has its own."""
    return f"{draw}-{Path(frames.name(index)).name}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rows", type=int, default=len(_ROWS), help="Only so many first ones.")
    parser.add_argument("--holdout", action="store_true", help="Score a fifth of the training set.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    own_the_process()
    settings = dict(own.split("=", 1) for own in given.set)
    asked = json.dumps([given.steps, given.holdout, settings])
    if (kept := given.out / "options.json").exists() and kept.read_text() != asked:
        parser.error(f"{given.out} holds figures for other options. Give --out a new folder.")
    given.out.mkdir(parents=True, exist_ok=True)
    kept.write_text(asked)
    bench = Bench(given.root, given.out.resolve(), settings, given.holdout)
    for count, what, spread in _ROWS[: given.rows]:
        scores = [bench.score(count, what, spread, d, given.steps) for d in range(given.draws)]
        deviation = f" ± {stdev(scores):.1f}" if scores[1:] else ""
        title = f"{count:,} {what}{'' if spread else ', not spread'}"
        print(f"| {title} | {fmean(scores):.1f}{deviation} |", flush=True)


if __name__ == "__main__":
    main()
