"""python -m benchmarks.objects DATA...: `unite train DATA` beside Cellpose 3.1 from scratch.

Each DATA has images/ and instances/ in train/ and in val/. The first of unite's three seeds starts
from an empty feature cache, and its whole command is timed. The others use that cache. Cellpose
then trains from random weights, in an environment of its own, for at least as long as the first
seed took. Its pretrained models are not compared. The row `regions` is the connected regions of
the first seed's foreground.

A second call adds what is missing, so calls with --only can run side by side, and a last call
without it prints the table and draws objects.jpg.
"""

import argparse
import fcntl
import json
import os
import shutil
import subprocess
import sys
import time
import venv
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import torch
from PIL import Image, ImageOps
from scipy import ndimage

import unite
from benchmarks.subjects import TILE, draw
from benchmarks.timing import machine
from unite.tasks.objects.drawing import outlined

Result = dict[str, float]

_SEEDS = ("seed-0", "seed-1", "seed-2")
_RUNS = (*_SEEDS, "regions", "cellpose")
_FIGURES = ("PQ", "F1", "count_error")
_PACKAGES = ("cellpose==3.1.1.2", "pillow")  # of Cellpose's environment
# As unite's commands do, which makes a step on a CPU faster.
_REUSE_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
_HEADER = "| Subject | Method | PQ | F1 | Count error (%) | Minutes × threads | GB |"


def run_logged(command: list[str | Path], log: Path, **variables: str) -> float:
    """Run a command with this process's number of threads, and return its peak GB."""
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())} | variables
    with log.open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise RuntimeError(f"A run failed. See {log}.")
    return usage.ru_maxrss * 1024 / 1e9


def run_unite(data: Path, folder: Path, seed: int) -> Result:
    cache = folder.with_name(_SEEDS[0]) / "cache"
    started = time.monotonic()
    command: list[str | Path] = [sys.executable, "-m", "unite", "train", data, "--seed", str(seed)]
    command += ["--out", folder / "run", "--set", f"CACHE.DIR={cache}"]
    gb = run_logged(command, folder / "log.txt")
    cost = {"minutes": (time.monotonic() - started) / 60, "threads": torch.get_num_threads()}
    metrics = json.loads((folder / "run/metrics.json").read_text())
    return {name: metrics[name] for name in _FIGURES} | cost | {"gb": gb}


def run_regions(data: Path, folder: Path, run: Path) -> Result:
    model = unite.load(run)
    (folder / "instances").mkdir()
    for path in (data / "val/images").iterdir():
        regions = ndimage.label(model.predict(path)["instances"] > 0)[0]
        Image.fromarray(regions.astype(np.uint16)).save(folder / f"instances/{path.stem}.png")
    return scores_of(data, folder)


def run_cellpose(data: Path, folder: Path, python: Path, minutes: float) -> Result:
    script = Path(__file__).with_name("cellpose_from_scratch.py")
    command: list[str | Path] = [python, "-I", script, data, folder, str(minutes)]
    variables = _REUSE_FREED_MEMORY | {"CELLPOSE_LOCAL_MODELS_PATH": str(folder / "models")}
    gb = run_logged(command, folder / "log.txt", **variables)
    return scores_of(data, folder) | json.loads((folder / "cost.json").read_text()) | {"gb": gb}


def cellposes_python(place: Path) -> Path:
    """Return the Python of an environment at `place`, after installing Cellpose there."""
    if not (python := place / "bin/python").exists():
        venv.create(place, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *_PACKAGES], check=True)
    return python


def scores_of(data: Path, folder: Path) -> Result:
    scores = unite.score(data, folder)
    return {name: scores[name] for name in _FIGURES}


def result_of(data: Path, name: str, given: argparse.Namespace) -> Result:
    """Return the result of one of `_RUNS`, after doing it and any that it needs."""
    folder = given.out / data.name / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # which waits while another call does this run
        if not (stored := folder / "result.json").exists():
            shutil.rmtree(folder, ignore_errors=True)  # a run that was cut off has no time
            folder.mkdir()
            stored.write_text(json.dumps(new_result(data, name, folder, given)))
    return json.loads(stored.read_text())


def new_result(data: Path, name: str, folder: Path, given: argparse.Namespace) -> Result:
    if name in (*_SEEDS[1:], "regions"):
        result_of(data, _SEEDS[0], given)
    if name == "regions":
        return run_regions(data, folder, folder.with_name(_SEEDS[0]) / "run")
    if name == "cellpose":
        threads = torch.get_num_threads()
        minutes = given.minutes or core_minutes(result_of(data, _SEEDS[0], given)) / threads
        python = given.cellpose or cellposes_python(given.out / "cellpose-environment")
        return run_cellpose(data, folder, python, minutes)
    return run_unite(data, folder, _SEEDS.index(name))


def core_minutes(result: Result) -> float:
    return result["minutes"] * result["threads"]


def rows(data: Path, given: argparse.Namespace) -> list[list[str]]:
    """Return a subject's rows. unite's has the seeds' mean, and the first seed's time."""
    *seeds, regions, cellpose = (result_of(data, name, given) for name in _RUNS)
    first = seeds[0] | {"gb": max(seed["gb"] for seed in seeds)}
    # A GPU's plan makes no cache.
    shutil.rmtree(given.out / data.name / _SEEDS[0] / "cache", ignore_errors=True)

    def cost(result: Result) -> list[str]:
        return [f"{result['minutes']:.1f} × {result['threads']}", f"{result['gb']:.1f}"]

    def figures(result: Result) -> list[str]:
        return [f"{result[name]:.1f}" for name in _FIGURES]

    of_seeds = ([seed[name] for seed in seeds] for name in _FIGURES)
    means = [f"{fmean(values):.1f} ± {stdev(values):.1f}" for values in of_seeds]
    rival = "Cellpose from scratch"
    if core_minutes(cellpose) < core_minutes(first):
        rival += ", which had less time"
    return [
        [data.name, "unite", *means, *cost(first)],
        [data.name, "Its connected regions", *figures(regions), "", ""],
        [data.name, rival, *figures(cellpose), *cost(cellpose)],
    ]


def pictures(data: Path, out: Path) -> list[Image.Image]:
    """Return a crowded validation image, and that under its labels and each prediction.

    It is chosen by its label alone: three quarters of the images have fewer objects.
    """

    def ids_in(folder: Path, image: Path) -> np.ndarray:
        return np.array(Image.open(folder / f"instances/{image.stem}.png"), np.int32)

    paths = sorted((data / "val/images").iterdir())
    paths.sort(key=lambda path: len(np.unique(ids_in(data / "val", path))))
    path = paths[3 * len(paths) // 4]
    predicted = unite.load(out / _SEEDS[0] / "run").predict(path)["instances"]
    photo = ImageOps.fit(Image.open(path).convert("RGB"), TILE)
    tiles = [photo]
    for ids in (ids_in(data / "val", path), predicted, ids_in(out / "cellpose", path)):
        fitted = ImageOps.fit(Image.fromarray(ids.astype(np.int32)), TILE, Image.Resampling.NEAREST)
        tiles.append(outlined(photo, np.array(fitted)))
    return tiles


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.objects", description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("runs/objects"))
    parser.add_argument("--only", nargs="+", choices=_RUNS, help="do these runs, with no table")
    parser.add_argument("--cellpose", type=Path, help="a Python that has Cellpose 3.1 and Pillow")
    parser.add_argument("--minutes", type=float, help="how long Cellpose trains, at least")
    given = parser.parse_args()
    given.out, subjects = given.out.resolve(), [data.resolve() for data in given.data]
    if given.only:
        for data in subjects:
            for name in given.only:
                print(data.name, name, result_of(data, name, given), flush=True)
        return
    print(f"{machine()}\n\n{_HEADER}\n{'|---' * 7}|")
    for data in subjects:
        print("\n".join(f"| {' | '.join(row)} |" for row in rows(data, given)), flush=True)
    print("\nCellpose's pretrained models are not compared.")
    tiles = [pictures(data, given.out / data.name) for data in subjects]
    draw(tiles, "Cellpose from scratch").save(given.out / "objects.jpg", quality=88, subsampling=0)


if __name__ == "__main__":
    main()
