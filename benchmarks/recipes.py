"""python -m benchmarks.recipes: each NYUv2 recipe's time for a photo, against its accuracy.

It times networks with random weights, takes the scores from the table in docs/results.md, and
draws docs/recipes.png.
"""

import re
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.timing import Work, machine, race
from unite.building import build
from unite.building.experiment import Overrides, load_experiment
from unite.inference.predict.images import predict_image
from unite.modules.folding import fold_batch_norms
from unite.utils.memory import own_the_process, reuse_freed_memory

_ROOT = Path(__file__).resolve().parents[1]
_ROW = re.compile(r"^\| `(\w+\.yaml)` \| (?:([\d.]+)|Untrained) \|", re.M)


def predicting(recipe: str) -> Work:
    cfg = load_experiment(_ROOT / "experiments/nyud" / recipe, _ROOT, Overrides()).cfg
    fold_batch_norms(net := build.network(cfg))
    build.speed(cfg).prepare(net, cpu := torch.device("cpu"), training=False)
    image = torch.randint(256, (3, 480, 640), dtype=torch.uint8)
    return partial(predict_image, build.predictor(cfg, net).eval(), build.tasks(cfg), image, cpu)


def draw(times: dict[str, float], scores: dict[str, str]) -> Figure:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for name, time in times.items():
        if scores[name]:
            axes.plot(time, score := float(scores[name]), "o", color="C0")
            axes.annotate(name, (time, score), (6, -10), textcoords="offset points")
        else:
            axes.axvline(time, ymax=0.65, color="0.7", linestyle=":")
            axes.text(time, 21, f"{name}, untrained", rotation=90, ha="right", color="0.4")
    axes.set(xscale="log", ylim=(20, 70), ylabel="mIoU on NYUv2's test frames")
    axes.set_xlabel("Milliseconds for a 480×640 photo, in torch")
    axes.set_title(machine(), fontsize="small")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    return figure


def main() -> None:
    own_the_process()
    reuse_freed_memory()
    scores = dict(_ROW.findall((_ROOT / "docs/results.md").read_text(encoding="utf-8")))
    rows = race("", {name: partial(predicting, name) for name in scores}, rounds=3)
    print(machine(), *(f"{row.variant}: {row.value:,.0f} ms" for row in rows), sep="\n")
    draw({row.variant: row.value for row in rows}, scores).savefig(_ROOT / "docs/recipes.png")


if __name__ == "__main__":
    main()
