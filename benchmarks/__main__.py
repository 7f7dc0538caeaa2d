"""make bench: every measure beside its baseline, as a table and as JSON."""

import argparse
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path

from benchmarks import frozen, loader, metrics, models, target
from benchmarks.timing import Row, machine
from unite.utils.memory import own_the_process, reuse_freed_memory


def _predicting(given: argparse.Namespace) -> Iterable[Row]:
    from benchmarks.predicting import predicting  # the only part that needs yacs

    return predicting(given.rounds, given.nyud, given.run)


_PARTS: dict[str, Callable[[argparse.Namespace], Iterable[Row]]] = {
    "limit": lambda _: models.limit(),
    "flops": lambda _: models.flops(),
    "loader": lambda given: loader.loader(given.rounds, given.nyud),
    "metrics": lambda given: metrics.metrics(min(given.rounds, 3)),
    "frozen": lambda given: frozen.frozen(given.rounds),
    "evaluation": lambda given: models.evaluations(given.rounds),
    "predict": _predicting,
    "step": lambda given: models.steps(given.rounds),
    "memory": lambda _: models.memory(),
    "target": lambda given: target.target(given.rounds, given.nyud),
    "compiled": lambda given: models.compiled(given.rounds),
}
_USUAL = [own for own in _PARTS if own not in ("compiled", "frozen" if models.ON_GPU else "target")]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(_PARTS), default=_USUAL)
    parser.add_argument("--rounds", type=int, default=20 if models.ON_GPU else 3)
    parser.add_argument("--nyud", type=Path, help="NYUv2's list layout, for real photos")
    parser.add_argument("--run", type=Path, help="a trained run, for the part `predict`")
    parser.add_argument("--json", type=Path, default=Path("runs/bench.json"))
    given = parser.parse_args()
    own_the_process()
    reuse_freed_memory(
        "cuda" if models.ON_GPU else "cpu"
    )  # as the commands do, and for the baselines too
    print(f"{machine()}\n\n| Measure | Variant | Result | Gain | Peak MB |\n|---|---|---|---|---|")
    rows = []
    given.json.parent.mkdir(parents=True, exist_ok=True)
    for part in given.only:
        for row in _PARTS[part](given):
            gain = "" if row.ratio is None else f"{row.ratio:.2f}×"
            peak = "" if row.peak_mb is None else f"{row.peak_mb:,.0f}"
            result = f"{row.value:,.1f} {row.unit}"
            print(f"| {row.measure} | {row.variant} | {result} | {gain} | {peak} |", flush=True)
            rows.append(asdict(row))
            given.json.write_text(json.dumps({"machine": machine(), "rows": rows}, indent=2))


if __name__ == "__main__":
    main()
