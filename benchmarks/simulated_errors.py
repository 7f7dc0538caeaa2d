"""python -m benchmarks.simulated_errors: how often a total's interval holds, on made-up errors.

Each cell has the percent of the intervals that hold the true total, and after the slash half their
median width, in percent of the mean true total.
"""

from collections.abc import Callable, Iterable
from itertools import product

import numpy as np
from tabulate import tabulate

from unite.tasks.totals import Amounts, fit_errors

Pair = tuple[np.ndarray, np.ndarray]  # some images' true and predicted amounts
Random = np.random.Generator


def _proportional(rng: Random, true: np.ndarray) -> Pair:
    return true, true * rng.lognormal(0.1, 0.2, len(true))


def _tiny(rng: Random, true: np.ndarray) -> Pair:
    return true, true * rng.lognormal(0, 0.03, len(true))


def _constant(rng: Random, true: np.ndarray) -> Pair:
    return true, (true + rng.normal(0.2, 0.2, len(true))).clip(0)


def _skewed(rng: Random, true: np.ndarray) -> Pair:
    return true, true * (1.1 - rng.lognormal(-2.2, 1, len(true))).clip(0)


def _rare_failures(rng: Random, true: np.ndarray) -> Pair:
    fails, left = rng.random(n := len(true)) < 0.08, rng.uniform(0, 0.4, n)
    return true, true * np.where(fails, left, rng.lognormal(0, 0.05, n))


def _false_alarms(rng: Random, true: np.ndarray) -> Pair:
    return true, true + (rng.random(len(true)) < 0.15) * rng.exponential(1, len(true))


def _often_absent(rng: Random, true: np.ndarray) -> Pair:
    true = true * (rng.random(n := len(true)) < 0.5)
    seen = true * rng.lognormal(0, 0.25, n) * (rng.random(n) > 0.1)
    return true, seen + (rng.random(n) < 0.2) * rng.exponential(0.2, n)


def _mostly_exact(rng: Random, mean: np.ndarray) -> Pair:
    true = rng.poisson(2 * mean)
    return true, rng.binomial(true, 0.93) + rng.poisson(0.05, len(true))


def _fragments(rng: Random, mean: np.ndarray) -> Pair:
    true = 1 + rng.poisson(mean)
    return true, true + rng.negative_binomial(1, 0.3, len(true))


def _crowds(rng: Random, mean: np.ndarray) -> Pair:
    """Return counts that vary widely, of which a greater part is missed the larger they are."""
    true = rng.poisson(20 * mean * rng.lognormal(0, 0.75, n := len(mean)))
    return true, rng.binomial(true, 1 / (1 + true / 300 * rng.exponential(1, n))) + rng.poisson(
        1, n
    )


KINDS: dict[str, Callable[[Random, np.ndarray], Pair]] = {
    function.__name__[1:]: function
    for function in (
        *(_proportional, _tiny, _constant, _skewed, _rare_failures, _false_alarms, _often_absent),
        *(_mostly_exact, _fragments, _crowds),
    )
}


def coverage(trials: Iterable[tuple[float, float, float]]) -> tuple[float, float]:
    """Return a cell's two figures as shares, from each trial's two ends and its true total."""
    low, high, true = np.array(list(trials)).T
    return np.mean((low <= true) & (true <= high)), np.median(high - low) / 2 / true.mean()


def simulate(
    kind: str, n_held_out: int, n_new: int, n_draws: int, gain: float = 1.0
) -> tuple[float, float]:
    """Return the `coverage` of one kind of errors. `gain` multiplies the new images' amounts."""
    rng, trials, ones = np.random.default_rng([n_held_out, n_new]), [], np.ones(n_new)
    for _ in range(n_draws):
        if model := fit_errors(*KINDS[kind](rng, rng.lognormal(0, 0.8, n_held_out))):
            true, predicted = KINDS[kind](rng, gain * rng.lognormal(0, 0.8, n_new))
            trials.append((*model.interval(Amounts(predicted, ones, ones), False), true.sum()))
    return coverage(trials)


def main() -> None:
    cases = [*product((8, 20, 60), (1, 10, 10_000), [1.0]), (20, 10, 0.3), (20, 10, 3.0)]
    rows = []
    for n_held_out, n_new, gain in cases:
        cells = (simulate(kind, n_held_out, n_new, 500, gain) for kind in KINDS)
        rows.append([n_held_out, n_new, gain, *(f"{100 * c:.0f}/{100 * w:.0f}" for c, w in cells)])
    print(tabulate(rows, ["held out", "new", "gain", *KINDS]))


if __name__ == "__main__":
    main()
