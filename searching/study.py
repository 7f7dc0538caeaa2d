"""Draw and store a search's trials with Optuna, in one Optuna study for each bracket."""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.samplers import BaseSampler, PartialFixedSampler, RandomSampler, TPESampler
from optuna.storages.journal import BaseJournalBackend, JournalStorage
from optuna.trial import TrialState

from unite.searching.search_file import SearchFile
from unite.settings.migrations import upgrade_identity
from unite.utils.atomic import write_text
from unite.utils.errors import UserError
from unite.utils.files import reading

FINISHED, STOPPED, DIVERGED, FAILED = "finished", "stopped", "diverged", "failed"
RUNNING, CANCELLED = "running", "cancelled"  # of trials that were pulled from a master
_STATES = {FINISHED: TrialState.COMPLETE, FAILED: TrialState.FAIL}  # TPE avoids pruned trials


class _Journal(BaseJournalBackend):
    """This writes Optuna's journal format atomically, so a kill never leaves half a decision."""

    def __init__(self, path: Path) -> None:
        self._path, self._logs = path, list[dict[str, Any]]()
        with reading(path, "a journal", "It is damaged. Restore it, or give --out a new folder"):
            self._logs += map(json.loads, path.read_bytes().splitlines() if path.exists() else ())

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return self._logs[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self._logs += json.loads(json.dumps(logs))

    def save(self) -> None:
        write_text(self._path, "".join(f"{json.dumps(log)}\n" for log in self._logs))


def stored_identity(path: Path) -> dict[str, Any]:
    """Return what must stay the same in the search whose journal is `path`, if it has begun."""
    storage = JournalStorage(_Journal(path))
    return next((s.user_attrs.get("identity", {}) for s in storage.get_all_studies()), {})


class Study:
    """This holds a search's trials, numbered from 1. Each change to one is stored atomically."""

    def __init__(self, path: Path, search: SearchFile, tpe: bool) -> None:
        self._search, self._tpe, self._journal = search, tpe, _Journal(path)
        self._storage = JournalStorage(self._journal)
        self._studies = [
            optuna.create_study(
                storage=self._storage,
                study_name=f"bracket-{number}",
                direction="minimize" if search.loop.smaller_is_better else "maximize",
                load_if_exists=True,
            )
            for number in range(len(search.searcher.brackets))
        ]
        now, first = search.identity() | {"--tpe": tpe}, self._studies[0]
        before = upgrade_identity(first.user_attrs.get("identity", now))
        if changed := [key for key in before if before[key] != now.get(key)]:
            raise UserError(
                f"{path.parent} holds another search: {changed[0]} was {before[changed[0]]} and is "
                f"now {now.get(changed[0])}. Undo the change, or give --out a new folder."
            )
        first.set_user_attr("identity", now)
        self._journal.save()

    def trials(self) -> list[dict[str, Any]]:
        """Return each trial's `trial`, `settings` and `curve`, plus what `end` stored for it."""
        records = (trial.user_attrs for study in self._studies for trial in study.get_trials())
        return sorted(records, key=lambda trial: trial["trial"])

    def n_to_come(self) -> list[int]:
        """Return the number of trials still to be drawn in each bracket."""
        pairs = zip(self._search.searcher.brackets, self._studies, strict=True)
        return [max(bracket.n_trials - len(study.get_trials(False)), 0) for bracket, study in pairs]

    def draw(self) -> dict[str, Any]:
        """Draw the next trial, which depends only on its number and the results so far."""
        brackets, spaces = self._search.searcher.brackets, self._search.spaces
        left = self.n_to_come()
        study = self._studies[max(range(len(left)), key=lambda i: left[i] / brackets[i].n_trials)]
        study.sampler = self._sampler(number := len(self.trials()) + 1)
        trial = study.ask({key: space.distribution for key, space in spaces.items()})
        settings = {key: space.value(trial.params[key]) for key, space in spaces.items()}
        self._note(trial, trial=number, settings=settings, curve=[])
        return trial.user_attrs

    def _sampler(self, number: int) -> BaseSampler:
        seed = int(np.random.SeedSequence([self._search.loop.seed, number]).generate_state(1)[0])
        spaces, first = self._search.spaces, self._search.first_trial
        if number == 1 and first:
            params = {key: space.param(first[key]) for key, space in spaces.items()}
            return PartialFixedSampler(params, RandomSampler())
        if self._search.is_grid:
            point = next(islice(product(*(s.choices for s in spaces.values())), number - 1, None))
            return PartialFixedSampler(dict(zip(spaces, point, strict=True)), RandomSampler())
        return TPESampler(seed=seed) if self._tpe else RandomSampler(seed)

    def judge(self, number: int, curve: Sequence[Mapping[str, Any]]) -> str:
        """Return why the trial should stop at its last validation, or "". It is safe to repeat."""
        trial, rungs = self._open(number)
        last, verdict = curve[-1], trial.user_attrs.get("verdict", "")
        time = last["epoch" if self._search.searcher.time_metric == "epochs" else "step"]
        reached = sum(time >= rung for rung in rungs)
        if not verdict and self._loses(trial, min(reached, len(rungs) - 1), self._score(last)):
            verdict = STOPPED
        verdict = FINISHED if rungs and reached == len(rungs) else verdict
        self._note(trial, curve=list(curve), verdict=verdict)
        reasons = {STOPPED: "ASHA ranks it too low.", FINISHED: "That is searcher.max_time."}
        return reasons.get(verdict, "")

    def _score(self, entry: Mapping[str, Any]) -> float:
        """Return a validation's score, or if it has none, the worst possible."""
        loop = self._search.loop
        return loop.sort_key(entry) * (1 if loop.smaller_is_better else -1)

    def _loses(self, trial: optuna.Trial, n_rungs: int, score: float) -> bool:
        """Enter the trial in the first `n_rungs` rungs, and return whether it loses in a new one.

        As on a master, it goes on if it is among the best `1 / divisor` that have entered so far.
        Optuna's own pruner takes no divisor below 2.
        """
        sign = 1 if self._search.loop.smaller_is_better else -1
        divisor = self._search.searcher.divisor
        for rung in range(trial.user_attrs.get("rungs", 0), n_rungs):
            step = math.ceil(max(divisor, 2) ** rung)  # under which the journal holds this rung
            trial.set_user_attr("rungs", rung + 1)
            trial.report(score, step)
            reports = [rival.intermediate_values for rival in trial.study.get_trials(False)]
            entered = [
                scores[min(at for at in scores if at >= step)]
                for scores in reports
                if max(scores, default=0) >= step
            ]
            n_better = sum(sign * rival_score < sign * score for rival_score in entered)
            if n_better >= max(int(len(entered) / divisor), 1):
                return True
        return False

    def end(self, number: int, state: str = "", **more: Any) -> dict[str, Any]:
        """End a trial and return it. A `state` marks a bad end, ranked last on its next rung."""
        trial, rungs = self._open(number)
        known, loop = trial.user_attrs, self._search.loop
        if state and known.get("verdict") != STOPPED:
            self._loses(trial, min(known.get("rungs", 0) + 1, len(rungs) - 1), self._score({}))
        best: dict[str, Any] = min(known["curve"], key=loop.sort_key, default={})
        if not state and not math.isfinite(self._score(best)):
            state, more["reason"] = FAILED, f"Its {loop.metric} is not a number."
        elif not state:
            cut = known["verdict"] == STOPPED and known["curve"][-1]["step"] < more["length"]
            state = STOPPED if cut else FINISHED
        for key, value in (more | {"state": state, "best": best}).items():
            trial.set_user_attr(key, value)
        value = self._score(best) if state == FINISHED else None
        trial.study.tell(trial, value, _STATES.get(state, TrialState.PRUNED))
        self._journal.save()
        return self.trials()[number - 1]

    def _open(self, number: int) -> tuple[optuna.Trial, Sequence[int]]:
        for study, bracket in zip(self._studies, self._search.searcher.brackets, strict=True):
            for frozen in study.get_trials(deepcopy=False):
                if frozen.user_attrs["trial"] == number:
                    place = self._storage.get_study_id_from_name(study.study_name), frozen.number
                    key = self._storage.get_trial_id_from_study_id_trial_number(*place)
                    return optuna.Trial(study, key), bracket.rungs
        raise LookupError(number)

    def _note(self, trial: optuna.Trial, /, **facts: Any) -> None:
        for key, value in facts.items():
            trial.set_user_attr(key, value)
        self._journal.save()
