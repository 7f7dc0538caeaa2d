"""The stub master's searcher, whose trials are drawn and stopped as a real one's are.

It makes one trial at a time, but for a grid.
"""

import math
import random
from itertools import product


def _as_json_gives(value):
    """1.0 arrives as 1."""
    if isinstance(value, list):
        return list(map(_as_json_gives, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _grid(space):
    """Return all values of a categorical space, or of a dict of them."""
    if not isinstance(space, dict):
        return [_as_json_gives(space)]
    if "type" in space:
        return _as_json_gives(space["vals"])
    keys = sorted(space)
    return [dict(zip(keys, x, strict=True)) for x in product(*(_grid(space[k]) for k in keys))]


class Searcher:
    """`map_order` stands for Go's order of a map's keys, which no seed fixes."""

    def __init__(self, config, map_order, add_trial):
        self._config, self._spaces = config["searcher"], config["hyperparameters"]
        self._draws = random.Random(config["reproducibility"]["experiment_seed"])
        self._map_order, self._add_trial, self._created = map_order, add_trial, 0
        self.rungs, self._reached = [], {}  # each length with its scores; each trial's next rung
        if self._config["name"] in ("adaptive_asha", "async_halving"):
            divisor, top = self._config.get("divisor", 4), self._config["max_time"]
            downs = range(self._config.get("num_rungs", 3))[::-1]
            self.rungs = [(max(int(top / divisor**down), 1), []) for down in downs]

    def start(self):
        if self._config["name"] == "grid":
            for hparams in _grid(self._spaces)[::-1][self._created :]:  # not in the order of `vals`
                self._created += 1
                self._add_trial(hparams, self._draws.getrandbits(31))
        elif self._created < self._config.get("max_trials", 1):
            self._created += 1
            hparams = {key: self._draw(self._spaces[key]) for key in sorted(self._spaces)}
            self._add_trial(hparams, self._draws.getrandbits(31))

    def stops(self, trial, metrics):
        """A trial that goes on after its stop enters the same rung again, and starts another."""
        for length, scores in self.rungs[self._reached.get(trial, 0) :]:
            if metrics[self._config["time_metric"]] < length:
                break
            score = metrics[self._config["metric"]]
            score = score if self._config["smaller_is_better"] else -score
            scores.append(score)
            places = max(int(len(scores) / self._config.get("divisor", 4)), 1)
            if scores is self.rungs[-1][1] or sorted(scores).index(score) >= places:
                self.start()
                return True
            self._reached[trial] = self._reached.get(trial, 0) + 1
        return False

    def failed(self, trial):
        if self.rungs:
            self.rungs[self._reached.get(trial, 0)][1].append(math.inf)
        self.start()

    def _draw(self, space):
        if not isinstance(space, dict):
            return _as_json_gives(space)
        if "type" not in space:
            keys = self._map_order.sample(list(space), len(space))
            return {key: self._draw(space[key]) for key in keys}
        if space["type"] == "categorical":
            return _as_json_gives(space["vals"][int(self._draws.random() * len(space["vals"]))])
        if space["type"] == "int":
            return self._draws.randint(space["minval"], space["maxval"])
        value = self._draws.uniform(space["minval"], space["maxval"])
        return space["base"] ** value if space["type"] == "log" else value
