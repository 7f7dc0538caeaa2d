"""python -m benchmarks.peer NYUV2 --python PEERS_PYTHON: unite beside lightly-train.

Both segment NYUv2 from the same DINOv2-small weights. unite trains first, and at each of two sizes
the peer then gets steps for at least that time. `unite score` scores them all.
"""

import argparse
import json
import math
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import unite
from benchmarks.timing import machine
from unite.data.frames import spread
from unite.data.layouts.nyud import CLASS_NAMES, open_nyud
from unite.modules import build_branch
from unite.modules.precision import capabilities
from unite.utils.memory import own_the_process

_RECIPE = "experiments/nyud/dinov2_cpu.yaml"
_MODEL = "dinov2/vits14-noreg-linear"  # its EoMT takes only other weights, with registers
# All else is the peer's default. unite's size lets it take many more steps.
_PEERS: dict[str, dict[str, Any] | None] = {"default": None, "small": {"image_size": (224, 224)}}
_OUTER_KEYS = {
    "embedding.token": "cls_token",
    "embedding.positions": "pos_embed",
    "embedding.patches": "patch_embed.proj",
}


def write_frames(nyud: Path, root: Path, n_test: int) -> None:
    """In the folders that both read."""
    for split, source, count in (
        ("train", "train", 795),
        ("val", "val", n_test),
        ("one", "val", 1),
    ):
        frames = open_nyud(nyud, source, ["seg"])
        for index in spread(frames, count):
            for folder, name in (
                ("images", frames.name(index)),
                ("seg", frames.labelled(index)["seg"]),
            ):
                (root / split / folder).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(nyud / name, root / split / folder / f"{index}{Path(name).suffix}")
    (root / "class_names.txt").write_text("\n".join(CLASS_NAMES))


def write_weights(folder: Path) -> None:
    """The hub's, under the authors' keys and file name, where the peer looks before a download."""
    hub = load_file(hf_hub_download("facebook/dinov2-small", "model.safetensors"))
    state = {"mask_token": hub["embeddings.mask_token"]}
    for key, tensor in build_branch("DINOv2S", 1).trunk.rename_pretrained(hub).items():
        _, stage, rest = key.split(".", 2)
        if rest.startswith("blocks."):
            _, block, rest = rest.split(".", 2)
            rest = f"blocks.{3 * int(stage) + int(block)}.{rest}"
        for ours, theirs in _OUTER_KEYS.items():
            rest = rest.replace(ours, theirs)
        state[rest] = tensor
    folder.mkdir()
    torch.save(state, folder / "dinov2_vits14_pretrain.pth")


def train_peer(python: Path, name: str, root: Path, steps: int, predict: bool) -> float:
    job = {
        "model": _MODEL,
        "transform_args": _PEERS[name],
        "precision": "bf16-mixed" if capabilities().get("avx512_bf16") else "32-true",
        **{key: str(root / key) for key in ("data", "weights")},
        "out": str(root / name),
        "classes": CLASS_NAMES,
        "steps": steps,
        "predict": predict,
    }
    script = Path(__file__).with_name("peer_lightly.py")
    printed = subprocess.check_output([python, "-I", script, json.dumps(job)], text=True)
    return float(printed.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.peer", description=__doc__)
    parser.add_argument("nyud", type=Path)
    parser.add_argument("--python", type=Path, required=True, help="one that has lightly-train")
    parser.add_argument("--out", type=Path, default=Path("runs/peer"), help="a new folder")
    parser.add_argument("--epochs", type=int, default=2, help="unite's, which set the time")
    parser.add_argument("--test-frames", type=int, default=654)
    given = parser.parse_args()
    (root := given.out.resolve()).mkdir(parents=True)
    own_the_process()
    write_frames(given.nyud, root / "data", given.test_frames)
    write_weights(root / "weights")
    data = {"DATASET_NAME": "folder", "DATASET_DIR": root / "data", "MTL.TASKS": ["seg"]}

    def show(name: str, steps: int, seconds: float, predictions: Path) -> None:
        scores = unite.score(_RECIPE, predictions, settings=data)
        figures = f"{scores['mIoU']:.1f} | {scores['pixel_acc']:.1f}"
        print(f"| {name} | {steps} | {seconds:.0f} | {figures} |", flush=True)

    print(f"{machine()}\n\n| Trainer | Steps | Seconds | mIoU | Pixel accuracy |\n{'|---' * 5}|")
    own: dict[str, Any] = {"INPUT_SHORT_SIDE": 224, "TRAIN.OUTPUT_SIZE": [-1, -1], "TEST.LIMIT": 1}
    own |= {"MTL.BACKBONE_TYPE": "DINOv2S", "INFERENCE.MIRROR": False}
    own["CACHE.DIR"], began = str(root / "cache"), time.monotonic()
    run = unite.train(_RECIPE, root / "run", epochs=given.epochs, settings=data | own)
    allowed = time.monotonic() - began
    unite.predict(run, root / "data/val/images", root / "unite")
    show("unite", run.results["step"], allowed, root / "unite")
    for name in _PEERS:
        one, four = (train_peer(given.python, name, root, n, False) for n in (1, 4))
        steps = max(1 + math.ceil(3 * (allowed - one) / (four - one)), 1)
        while (seconds := train_peer(given.python, name, root, steps, True)) < allowed:
            steps = math.ceil(1.1 * steps * allowed / seconds)  # so that it never gets less
        show(f"lightly-train, {name}", steps, seconds, root / name)


if __name__ == "__main__":
    main()
