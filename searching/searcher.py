"""Read an experiment's `searcher` section as a master of Determined 0.38.1 does."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unite.settings.loop import HALVING_SEARCHERS
from unite.settings.values import Parser, integer, list_of, number, one_of, parse
from unite.utils.errors import UserError

_NAMES = ("grid", "random", *HALVING_SEARCHERS)
_MODES = ("aggressive", "standard", "conservative")


@dataclass(frozen=True)
class Bracket:
    """A bracket is a group of trials that compete only with each other. Its last rung ends them."""

    n_trials: int
    rungs: tuple[int, ...] = ()  # the times at which they are ranked


@dataclass(frozen=True)
class Searcher:
    brackets: tuple[Bracket, ...]
    most_at_once: int  # 0 is no limit
    divisor: float = 4
    time_metric: str = "epochs"


def read_searcher(section: Mapping[str, Any], grid_size: int, source: str) -> Searcher:
    """Parse the `searcher` section, and divide its trials among brackets."""

    def get(key: str, parser: Parser, default: Any = None) -> Any:
        if (value := default if section.get(key) is None else section[key]) is None:
            raise UserError(f"{source}: searcher.{key} is missing. Add it.")
        return parse(parser, value, f"searcher.{key}", source)

    if section.get("name") == "single":
        raise UserError(
            f"{source} is no search, since searcher.name is single. Give it to unite train, or "
            "start from a file in experiments/search."
        )
    for key in ("source_trial_id", "source_checkpoint_uuid"):
        if section.get(key):
            raise UserError(
                f"{source}: searcher.{key} needs a master. Set TRAIN.START_FROM instead."
            )
    name = get("name", one_of(_NAMES))
    at_once = get("max_concurrent_trials", integer(0), 16)
    n_trials = grid_size if name == "grid" else get("max_trials", integer(1))
    if name not in HALVING_SEARCHERS:
        return Searcher((Bracket(n_trials),), at_once)

    divisor, top = get("divisor", _above_one, 4), get("max_time", integer(1))
    if name == "async_halving":
        depths = [get("num_rungs", integer(1))]
    else:
        most = int(math.log(min(top, n_trials)) / math.log(divisor)) + 1
        most = min(most, get("max_rungs", integer(1), 5))
        fewest = dict(zip(_MODES, (most, (most + 1) // 2, 1), strict=True))
        usual = range(fewest[get("mode", one_of(_MODES), "standard")], most + 1)
        depths = sorted(get("bracket_rungs", list_of(integer(1)), []) or usual, reverse=True)
    # Each bracket gets about as many steps, and the deepest the trials that rounding leaves.
    weights = [divisor ** (depth - 1) / depth for depth in depths]
    counts = [max(int(weight / sum(weights) * n_trials), 1) for weight in weights]
    counts[0] += max(n_trials - sum(counts), 0)
    brackets = tuple(
        Bracket(count, tuple(max(int(top / divisor**down), 1) for down in range(depth)[::-1]))
        for count, depth in zip(counts, depths, strict=True)
    )
    return Searcher(brackets, at_once, divisor, get("time_metric", one_of(("epochs", "batches"))))


def _above_one(value: Any) -> float:
    if (divisor := number()(value)) <= 1:
        raise ValueError("a number above 1")
    return divisor
