"""make gpu-check: the GPU's tests and benchmark in a set time, as a table and a JSON file.

Each part is a process of its own, so that none can hide another's result.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from unite.utils import packages

_ROOT = Path(__file__).resolve().parents[1]
_GRACE_SECONDS = 10
_MACHINE = "from benchmarks.timing import *; print(default_device().type, machine())"


@dataclass(frozen=True)
class Part:
    share: int  # of the time. What a part leaves goes to those after it
    tests: str = ""
    measures: tuple[str, ...] = ()


PARTS = {
    "target": Part(2, measures=("target",)),
    "trial": Part(3, tests="tests/gpu/test_trial.py"),
    "gradients": Part(5, tests="tests/gpu/test_gradients.py"),
    "benchmark": Part(2, measures=("limit", "evaluation", "step", "memory")),
}
ON_REQUEST = {"compiled": Part(1, measures=("compiled",))}  # compiling alone takes minutes
_TOO_LARGE_FOR_A_CPU = "not (VGG or R18V1 or R18V3P or R50 or R101 or DINOv2B or DINOv2L or fused)"


def run_part(name: str, part: Part, given: argparse.Namespace, seconds: float) -> dict[str, Any]:
    result, log = given.out / f".{name}.result", given.out / f"{name}.log"
    if part.tests:  # without tests/conftest.py, which hides the GPUs and keeps to one thread
        command = ["pytest", part.tests, "--confcutdir=tests/gpu", f"--junitxml={result}", "-rA"]
        command += ["-k", _TOO_LARGE_FOR_A_CPU] if given.cpu else []
    else:
        command = ["benchmarks", "--only", *part.measures, f"--json={result}"]
        command += [f"--nyud={given.nyud.resolve()}"] if given.nyud else []
    result.unlink(missing_ok=True)
    started = time.monotonic()
    status = _run([sys.executable, "-m", *command], log, seconds)
    found: dict[str, Any] = {
        "outcome": {0: "passed", None: "out of time"}.get(status, "failed"),
        "seconds": round(time.monotonic() - started),
        "finished": time.strftime("%Y-%m-%d %H:%M"),
    }
    with suppress(OSError, ValueError, ElementTree.ParseError):  # it died before it wrote any
        found |= _tests(result) if part.tests else {"rows": json.loads(result.read_bytes())["rows"]}
        result.unlink()
    if status == 0 and any(row["met"] is False for row in found.get("rows", ())):
        found["outcome"] = "missed a target"
    if status:
        found["log"] = log.read_text(errors="replace")[-2000:]
    return found


def _run(command: list[str], log: Path, seconds: float) -> int | None:
    """None if the time ran out. It is then interrupted first, so that it can write its results."""
    # A script's background job ignores interrupts, and so would its children.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with log.open("w") as file:
        process = subprocess.Popen(
            command, cwd=_ROOT, stdout=file, stderr=file, start_new_session=True, preexec_fn=listen
        )
    try:
        return process.wait(max(seconds - _GRACE_SECONDS, 0))
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _tests(report: Path) -> dict[str, Any]:
    found: dict[str, Any] = {"passed": 0, "skipped": 0, "failed": {}}
    for case in ElementTree.parse(report).iterfind(".//testcase[@name]"):
        if faults := [child for child in case if child.tag in ("failure", "error")]:
            found["failed"][case.get("name")] = faults[0].get("message", "")[:500]
        else:
            found["passed" if case.find("skipped") is None else "skipped"] += 1
    return found


def table(parts: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    yield "| Part | Measure | Variant | Result | Gain | Target |\n|---|---|---|---|---|---|"
    for name, part in parts.items():
        counts = ""
        if "passed" in part:
            counts = f"{part['passed']} passed, {len(part['failed'])} failed, "
            counts += f"{part['skipped']} skipped"
        yield f"| **{name}** | {counts} | | **{part['outcome']}**, {part['seconds']} s | | |"
        for test in list(part.get("failed", ()))[:10]:
            yield f"| | {test} | | failed | | |"
        for row in part.get("rows", ()):
            gain = "" if row["ratio"] is None else f"{row['ratio']:.2f}×"
            verdict = {True: ": met", False: ": missed", None: ": not judged"}[row["met"]]
            target = row["target"] and row["target"] + verdict
            result = f"{row['value']:,.1f} {row['unit']}"
            yield f"| | {row['measure']} | {row['variant']} | {result} | {gain} | {target} |"


def _set_up(given: argparse.Namespace) -> str:
    """Sets the parts' environment, and returns the machine's description."""
    given.out.mkdir(parents=True, exist_ok=True)
    if given.bundle.is_dir():
        packages.unpack(given.bundle, given.out / "packages")
        paths = [str(given.out / "packages"), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["UNITE_TEST_DEVICE"] = "cpu" if given.cpu else "cuda"
    if given.cpu:
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "UNITE_REHEARSAL": "1"}
    probe = subprocess.run(
        [sys.executable, "-c", _MACHINE], cwd=_ROOT, stdout=subprocess.PIPE, text=True
    )
    device, _, machine = probe.stdout.strip().partition(" ")
    if device != os.environ["UNITE_TEST_DEVICE"]:
        sys.exit("torch can use no GPU here. To rehearse on the CPU, run: make gpu-check CPU=1")
    return machine + (", standing in for a GPU at small sizes" if given.cpu else "")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, *ON_REQUEST], default=list(PARTS))
    parser.add_argument("--cpu", action="store_true", help="rehearse, with the CPU standing in")
    parser.add_argument("--minutes", type=float, default=8.5, help="for the whole command")
    parser.add_argument("--nyud", type=Path, help="NYUv2's list layout, for the loader")
    parser.add_argument("--bundle", type=Path, default=_ROOT / "offline-bundle")
    parser.add_argument("--out", type=lambda text: Path(text).resolve(), default="runs/gpu-check")
    given = parser.parse_args()
    deadline = time.monotonic() + 60 * given.minutes
    report: dict[str, Any] = {"machine": _set_up(given), "parts": {}}
    path = given.out / "gpu-check.json"
    with suppress(OSError, ValueError):  # parts that an earlier command ran here stay
        if (earlier := json.loads(path.read_bytes()))["machine"] == report["machine"]:
            report = earlier
    waiting = {name: (PARTS | ON_REQUEST)[name] for name in given.parts}
    for name, part in list(waiting.items()):
        share = part.share / sum(other.share for other in waiting.values())
        print(f"Running {name}, which logs to {given.out / name}.log", file=sys.stderr)
        report["parts"][name] = run_part(name, part, given, share * (deadline - time.monotonic()))
        del waiting[name]
        text = "\n".join([report["machine"], "", *table(report["parts"]), ""])
        path.write_text(json.dumps(report, indent=2))
        path.with_suffix(".md").write_text(text, encoding="utf-8")
    print(text)
    if unwell := [name for name in given.parts if report["parts"][name]["outcome"] != "passed"]:
        sys.exit(f"To give these all the time: make gpu-check PARTS='{' '.join(unwell)}'")


if __name__ == "__main__":
    main()
