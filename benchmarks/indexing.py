"""How the time and memory of indexing grow with a data set: python -m benchmarks.indexing"""

import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

from unite.data.frames import Frames
from unite.data.layouts.folder import Folder
from unite.data.layouts.nyud import open_nyud
from unite.data.layouts.taskonomy import open_taskonomy

TASKS = ("seg", "normal", "depth")
FRAMES_A_BUILDING = 2500


def touch(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def write(root: Path, n_frames: int) -> None:
    """Empty files, four a frame, for all three layouts."""
    for index in range(n_frames):
        for folder in ("images", *TASKS):
            touch(root / f"train/{folder}/{index:07d}.png")
        for domain in ("rgb", "segment_semantic", "normal", "depth_zbuffer"):
            name = f"point_{index}_view_0_domain_{domain.replace('t_s', 'ts')}.png"
            touch(root / f"b{index // FRAMES_A_BUILDING}" / domain / name)
    rows = "".join(f"b{building},1,0,0\n" for building in range(n_frames // FRAMES_A_BUILDING))
    (root / "split.csv").write_text(f"id,train,val,test\n{rows}")
    (root / "list").mkdir()
    for task, name in zip(TASKS, ("seg", "normal_mask", "depth"), strict=True):
        lines = (f"train/images/{i:07d}.png train/{task}/{i:07d}.png\n" for i in range(n_frames))
        (root / "list" / f"training_{name}.txt").write_text("".join(lines))


def main() -> None:
    layouts: dict[str, Callable[..., Frames]] = {
        "folder": lambda root, split, tasks: Folder(root).open(split, tasks),
        "nyud lists": open_nyud,
        "taskonomy": open_taskonomy,
    }
    print("| Layout | Files | Seconds | Peak MB | Kept MB |")
    for n_files in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), n_files // 4)
            for name, open_split in layouts.items():
                start = time.perf_counter()
                open_split(Path(folder), "train", TASKS)
                seconds = time.perf_counter() - start
                tracemalloc.start()
                frames = open_split(Path(folder), "train", TASKS)
                kept, peak = tracemalloc.get_traced_memory()
                tracemalloc.stop()
                if frames.problems or len(frames) != n_files // 4:
                    raise RuntimeError(f"{name} found {len(frames)} frames: {frames.problems[:1]}")
                figures = " | ".join(f"{v:.2f}" for v in (seconds, peak / 1e6, kept / 1e6))
                print(f"| {name} | {n_files:,} | {figures} |")


if __name__ == "__main__":
    main()
