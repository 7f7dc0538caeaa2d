"""python -m benchmarks.subjects DATA...: `unite train DATA` beside a U-Net that gets as long.

Each DATA has class_names.txt, and images/ and seg/ in train/ and in val/. unite's first seed starts
from an empty feature cache, and is timed. The others then share that cache and the cores. The
U-Net trains on the same cores for as long as unite's whole first command took. A second call adds
what is missing.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

import unite
from benchmarks.timing import machine
from benchmarks.unet import predict_with, train_unet
from unite.data.sources import as_source
from unite.data.sources.inputs import read_input
from unite.tasks.overlays import overlay
from unite.tasks.seg import Seg
from unite.utils.memory import own_the_process, reuse_freed_memory
from unite.utils.yaml_files import read_yaml

_N_SEEDS = 3
TILE = (280, 200)


def start_unite(data: Path, out: Path, seed: int, threads: int) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "unite", "train", str(data), "--seed", str(seed)]
    command += ["--out", str(out / f"seed-{seed}"), "--set", f"CACHE.DIR={out / 'cache'}"]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    with (out / f"seed-{seed}.log").open("w") as log:
        return subprocess.Popen(command, env=environment, stdout=log, stderr=log)


def run_unite(data: Path, out: Path) -> dict[str, float]:
    """Train every seed, and return the first one's minutes and peak GB."""
    threads = torch.get_num_threads()
    if not (timing := out / "timing.json").exists():
        started = time.monotonic()
        _, status, usage = os.wait4(start_unite(data, out, 0, threads).pid, 0)
        if status:
            raise RuntimeError(f"unite failed. See {out / 'seed-0.log'}.")
        minutes = (time.monotonic() - started) / 60
        timing.write_text(json.dumps({"minutes": minutes, "gb": usage.ru_maxrss / 1e6}))
    others = [seed for seed in range(1, _N_SEEDS) if not (out / f"seed-{seed}").exists()]
    running = [start_unite(data, out, seed, max(threads // len(others), 1)) for seed in others]
    statuses = [process.wait() for process in running]
    if any(statuses):
        raise RuntimeError(f"unite failed. See the logs in {out}.")
    return json.loads(timing.read_text())


def run_unet(data: Path, out: Path, minutes: float) -> dict[str, float]:
    """Train the U-Net, and return its steps and its mIoU."""
    if not (result := out / "unet.json").exists():
        turns = read_yaml(out / "seed-0/plan.yaml")["hyperparameters"]["TRAIN"]["RANDOM_TURN"]
        net, steps = train_unet(data, 60 * minutes, is_scene=not turns)
        predict_with(net, data / "val/images", out / "unet")
        score = unite.score(data, out / "unet")["mIoU"]
        result.write_text(json.dumps({"steps": steps, "mIoU": score}))
    return json.loads(result.read_text())


def row(data: Path, out: Path) -> str:
    out.mkdir(parents=True, exist_ok=True)
    cost = run_unite(data, out)
    unet = run_unet(data, out, cost["minutes"])

    def of_each_seed(name: str) -> list[Any]:
        return [json.loads((out / f"seed-{s}" / name).read_text()) for s in range(_N_SEEDS)]

    scores = [metrics["mIoU"] for metrics in of_each_seed("metrics.json")]
    confusion = np.sum([details["seg"]["confusion"] for details in of_each_seed("details.json")], 0)
    areas = confusion.sum(0) / confusion.sum(1)
    cells = (
        data.name,
        f"{fmean(scores):.1f} ± {stdev(scores):.1f}",
        f"{areas.min():.2f} to {areas.max():.2f}",
        f"{cost['minutes']:.1f}, {cost['gb']:.1f}",
        f"{unet['mIoU']:.1f} in {unet['steps']} steps",
    )
    return f"| {' | '.join(cells)} |"


def pictures(data: Path, out: Path) -> list[Image.Image]:
    """Return the middle validation image, and that image under its labels and each prediction."""
    paths = sorted((data / "val/images").iterdir())
    photo = Image.open(path := paths[len(paths) // 2]).convert("RGB")
    model = unite.load(out / "seed-0")
    masks = [np.array(Image.open(f / f"seg/{path.stem}.png")) for f in (data / "val", out / "unet")]
    masks.insert(1, model.predict(path)["seg"])
    task, pixels = Seg("seg", model.class_names), read_input(as_source(photo))
    return [photo, *(overlay(task, pixels, torch.from_numpy(mask)) for mask in masks)]


def draw(rows: list[list[Image.Image]], rival: str = "U-Net") -> Image.Image:
    (width, height), gap, top = TILE, 4, 24
    sheet = Image.new("RGB", (4 * (width + gap), top + len(rows) * (height + gap)), "white")
    for column, title in enumerate(("Image", "Label", "unite", rival)):
        left = column * (width + gap)
        ImageDraw.Draw(sheet).text((left + 2, 2), title, "black", ImageFont.load_default(16))
        for index, tiles in enumerate(rows):
            sheet.paste(tiles[column].resize(TILE), (left, top + index * (height + gap)))
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.subjects", description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("runs/subjects"))
    given = parser.parse_args()
    own_the_process()
    reuse_freed_memory()
    places = [(data.resolve(), given.out.resolve() / data.name) for data in given.data]
    print(f"{machine()}\n\n| Subject | unite's mIoU | Areas | Minutes, GB | The U-Net's mIoU |")
    for data, out in places:
        print(row(data, out), flush=True)
    draw([pictures(*place) for place in places]).save(
        given.out / "subjects.jpg", quality=88, subsampling=0
    )


if __name__ == "__main__":
    main()
