"""Tell whether the answers so far are enough, and what to do next. docs/points.md has the rules."""

import json
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from unite.data.points.masks import FEW_ANSWERS
from unite.labelling.answers import Notes, Place
from unite.labelling.curve import LEAST_DRAWN, Curve, learning_curve
from unite.labelling.suggest import Suggester
from unite.storage.experiment_file import ExperimentFile
from unite.storage.run_folder import RunFolder
from unite.utils.errors import UserError
from unite.utils.logs import log

_DRAWN, _AT_RANDOM = "drawn", "random"  # the column and the cell that mark a random point
_STALE_SHARE = 0.05  # of the answers, which may be newer than the curve
_QUICK_CURVE = 2000  # answers, up to which the curve that is printed at the end lacks none
_MOST_NAMED = 6  # classes
_VERDICTS = {
    "rising": "The curve still rises, so more answers should help.",
    "level": "The curve has levelled off, so more answers would add little.",
    "": "Those are too few to tell whether the curve still rises.",
}


class Progress:
    """Keeps the curve of accuracy, and puts it into words with the counts of the answers."""

    def __init__(self, suggester: Suggester) -> None:
        self._suggester, self._answers = suggester, suggester.answers
        self._curve, self._measured_at = Curve(), (0, 0, list[str]())

    def notes(self, places: Iterable[Place]) -> Notes:
        """Return the cells by which a later start knows which of these were drawn at random."""
        return {at: {_DRAWN: _AT_RANDOM} for at in places if at in self._suggester.drawn}

    def measure(self, stale_share: float = _STALE_SHARE) -> None:
        """Measure the curve anew, unless at most this share of the answers has changed."""
        suggester, store, then = self._suggester, self._answers, self._measured_at
        version, n_answers, names = now = store.version, len(store), suggester.class_names()
        n_changed = max(version - then[0], abs(n_answers - then[1]))
        if n_changed <= stale_share * n_answers and names == then[2]:
            return
        answers, marks = store.read(), store.notes(_DRAWN)
        places = [place for place, name in answers.items() if name and place in suggester.pixels]
        ages = [n if suggester.members[at.image].teaches else -n for n, at in enumerate(places, 1)]
        drawn = [n for n, place in enumerate(places) if marks.get(place) == _AT_RANDOM]
        examples = suggester.examples(places, answers)
        ages += [0] * (len(examples.names) - len(places))
        self._curve, self._measured_at = learning_curve(examples, ages, drawn), now

    def state(self) -> dict[str, Any]:
        """Return what the page shows of this. It takes no longer with more answers."""
        suggester, curve, counts = self._suggester, self._curve, self._suggester.class_counts()
        coverage = f"in {self._answers.n_images()} of {len(suggester.members)} photos"
        if suggester.n_labelled:
            coverage += f" ({suggester.n_labelled} with other labels)"
        if counts[""]:
            coverage += f", and {counts['']} skipped"
        names = (
            n for n in suggester.class_names() if n.casefold() not in suggester.classes_in_masks
        )
        few = _few_in_words({name: counts[name.casefold()] for name in names})
        return {
            "n_answers": counts.total() - counts[""],
            "coverage": coverage,
            "enough": [*filter(None, [few, _curve_in_words(curve)])],
            "curve": [*zip(curve.counts, curve.accuracies, strict=True)],
        }

    def log_summary(self, typed: Path, file: ExperimentFile, run: Path | None) -> None:
        """Log what the page shows, and the next command.

        Args:
            typed: The experiment or the data set, as the user gave it.
            file: What that stands for, with the user's settings.
            run: The trained model, if the user gave one.
        """
        suggester = self._suggester
        try:
            self.measure(0 if len(self._answers) < _QUICK_CURVE else _STALE_SHARE)
        except UserError as error:  # the file is broken
            return log.warning("%s", error)
        state = self.state()
        lines = [f"Answers: {state['n_answers']} {state['coverage']}.", *state["enough"]]
        lines += [f"{n:7} answers {s:4.0%} {'#' * round(40 * s)}" for n, s in state["curve"]]
        arguments = _arguments(typed, file, suggester.data_set)
        advice = "Next"
        if self._can_train():
            start = ["--from", str(run)] if suggester.model_names.is_own else []
            words = ["train", *arguments, *start]
        else:
            advice = "Training needs two classes that each have answers in two photos. Next"
            words = ["label", *arguments]
        log.info("\n%s\n%s:\n\n    unite %s", "\n".join(lines), advice, shlex.join(words))

    def _can_train(self) -> bool:
        """Return whether two classes would be left to train on, whichever photo is held out."""
        answers = self._answers.read().items()
        pairs = {(name.casefold(), place.image) for place, name in answers if name}
        n_photos = Counter(name for name, _ in pairs)
        spread = {name for name, count in n_photos.items() if count > 1}
        return len(spread | self._suggester.classes_in_masks) > 1


def _few_in_words(counts: Mapping[str, int]) -> str:
    """Name the classes that have too few answers, the rarest first."""
    few = sorted((name for name, n in counts.items() if n < FEW_ANSWERS), key=counts.__getitem__)
    if not few:
        return "No class has too few answers." if counts else ""
    named = ", ".join(f"{name} ({counts[name]})" for name in few[:_MOST_NAMED])
    more = f" and {len(few) - _MOST_NAMED} more" if few[_MOST_NAMED:] else ""
    return f"These classes have fewer than {FEW_ANSWERS} answers: {named}{more}."


def _curve_in_words(curve: Curve) -> str:
    if not curve.counts:
        return (
            f"A curve of accuracy needs two photos, two classes, and {LEAST_DRAWN} answers at "
            f"points that were drawn at random. You have given {curve.n_drawn} of those."
        )
    accuracy = f"The guess is right at {curve.accuracies[-1]:.0%} of {curve.n_drawn} random points."
    return f"{accuracy} {_VERDICTS[curve.trend]}"


def _arguments(typed: Path, file: ExperimentFile, data_set: Path) -> list[str]:
    """Return the words that give another command the same data and settings."""
    settings = dict(file.settings)
    if typed.is_dir():
        settings.pop("DATASET_DIR", None)
        typed = data_set if RunFolder(typed).has_begun() else typed
    texts = {
        k: v if isinstance(v, str) else json.dumps(v, default=str) for k, v in settings.items()
    }
    return [str(typed), *(word for key in texts for word in ("--set", f"{key}={texts[key]}"))]
