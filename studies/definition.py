"""What a study consists of: reading a study file, and making an experiment's default study."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from unite.building.experiment import Overrides
from unite.modules.fusion.table import FUSIONS, ONE_TRUNK, SEPARATE_TRUNKS
from unite.modules.fusion.unite_layer import CONTEXT_SOURCES
from unite.settings.layers import Layer
from unite.settings.values import integer, list_of, parse, switch, text
from unite.storage.experiment_file import ExperimentFile, find_file
from unite.utils.errors import UserError, unknown
from unite.utils.logs import log
from unite.utils.parts import load_plugins
from unite.utils.trial_folders import or_installed
from unite.utils.yaml_files import read_yaml

N_SEEDS = 3
SINGLE = "single"  # the default study's row of single tasks

_OF_THE_STUDY = ("experiment", "seeds", "against", "rows")
_COUNTS = ("epochs", "batches", "batch_size")
_OF_A_ROW = ("alone", "start_from", "shown", *_COUNTS)


@dataclass(frozen=True)
class Row:
    """One line of a study's table: what it changes in the experiment, and where it starts."""

    name: str
    changes: Overrides = field(default_factory=Overrides)
    alone: bool = False  # whether it has one run for each task
    by_task: Mapping[str, Overrides] = field(default_factory=dict)  # further changes, if alone
    start_from: str = ""  # the row whose weights it starts from
    shown: bool = True
    folder_name: str = ""  # a pattern with `{seed}`, in place of the usual name of its runs


@dataclass(frozen=True)
class Study:
    """An experiment, and the rows and seeds to train it with."""

    experiment: ExperimentFile  # with the settings that all rows have
    rows: Mapping[str, Row]
    seeds: list[int]
    against: str  # the row that the others are compared with
    single: str | None  # the shown row whose single tasks Δm is measured against
    length: dict[str, int] | None = None  # in place of the experiment's
    source: str = ""  # the study file. The default study has none

    def with_rows(self, names: Iterable[str]) -> "Study":
        """Return the study with only these rows, and those that they need."""
        shown = [*names, self.against, *filter(None, [self.single])]
        for name in shown:
            if name not in self.rows:
                raise UserError(f"--rows: {unknown('the row', name, self.rows)}")
        needed = {start for name in shown for start in self.lineage(name)}
        rows = {n: replace(row, shown=n in shown) for n, row in self.rows.items() if n in needed}
        return replace(self, rows=rows)

    def lineage(self, name: str) -> list[str]:
        """Return a row's name, then that of the row that it starts from, and so on."""
        names = [name]
        while start := self.rows[names[-1]].start_from:
            place = f"{self.source}, row {names[-1]}: start_from"
            if start not in self.rows:
                raise UserError(f"{place}: {unknown('the row', start, self.rows)}")
            if start in names:
                raise UserError(f"{place} leads back to this row. Let one row start from none.")
            names.append(start)
        return names


def is_study(path: Path) -> bool:
    """Return whether a YAML file is a study, and not a Determined experiment."""
    content = read_yaml(path)
    return "hyperparameters" not in content and bool({"rows", "experiment"} & content.keys())


def read_study(file: ExperimentFile, pretraining: int | None = None) -> Study:
    """Read a study file, and import its plug-ins.

    Args:
        file: The study file, with the caller's settings. They override the file's top level.
        pretraining: The number of epochs of each row that another starts from.
    """
    content, source, folder = read_yaml(file.path), str(file.path), file.folder
    settings = _settings(content, _OF_THE_STUDY, source, folder)
    if not (name := parse(text, content.get("experiment"), "experiment", source)):
        raise UserError(f"{source} names no experiment. Add a line such as experiment: const.yaml.")
    beside = file.path.parent / name
    if not (path := beside if beside.is_file() else or_installed(name, folder)).is_file():
        raise UserError(f"{source}: experiment names {path}, which is no file. Correct the path.")
    if not (isinstance(written := content.get("rows"), Mapping) and written):
        raise UserError(f"{source} has no rows. Add some, as in rows: {{a: {{BASE_LR: 0.01}}}}.")
    rows = {name: _row(name, row, source, folder) for name, row in written.items()}

    # All runs import all plug-ins, since one process trains many. A row uses the parts it names.
    of_rows = [c.settings for row in rows.values() for c in (row.changes, *row.by_task.values())]
    plugins = [p for layer in (settings, *of_rows) for p in layer.pop("PLUGINS", [])]
    settings |= file.settings
    if plugins := list(dict.fromkeys([*plugins, *settings.get("PLUGINS", [])])):
        load_plugins(plugins)
        settings["PLUGINS"] = plugins
    for key in file.settings:
        if keeping := [name for name, row in rows.items() if key in row.changes.settings]:
            log.warning("--set does not change the %s that %s states.", key, ", ".join(keeping))

    starts = {row.start_from for row in rows.values()} & rows.keys()
    if pretraining and not starts:
        raise UserError(f"No row of {source} has start_from, so leave out --pretrain.")
    if pretraining:
        rows |= {name: _with_epochs(rows[name], pretraining) for name in starts}
    experiment = find_file(path, None)._replace(settings=settings)
    if path == or_installed(name, folder) != folder / name:  # an installed recipe
        experiment = experiment._replace(folder=folder)
    against = _against(content, rows, source)
    single = next((n for n in (against, *rows) if rows[n].alone and rows[n].shown), None)
    study = Study(experiment, rows, _seeds(content, source), against, single, source=source)
    for name in rows:
        study.lineage(name)
    return study


def _row(name: object, content: Any, file: str, folder: Path) -> Row:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9][\w.+-]{0,63}", name, re.ASCII)):
        raise UserError(
            f"{file}: {name!r} cannot name a row, which names its folders. Write a text of up to "
            "64 letters, digits and the signs _ . + -, with a letter or a digit first."
        )
    changes = _changes(content, _OF_A_ROW, source := f"{file}, row {name}", folder)
    content, by_task = content or {}, {}
    if isinstance(alone := content.get("alone", False), Mapping):
        by_task = {t: _changes(c, _COUNTS, f"{source}, {t}", folder) for t, c in alone.items()}
    start_from = parse(text, content.get("start_from"), "start_from", source)
    for key in ("MTL.WEIGHT_PER_TASK", "TRAIN.START_FROM"):
        if start_from and any(key in c.settings for c in (changes, *by_task.values())):
            raise UserError(f"{source} has start_from and {key}. Leave out one of them.")
    return Row(
        name,
        changes,
        alone=isinstance(alone, Mapping) or parse(switch, alone, "alone", source),
        by_task=by_task,
        start_from=start_from,
        shown=parse(switch, content.get("shown", True), "shown", source),
    )


def _changes(content: Any, options: Iterable[str], source: str, folder: Path) -> Overrides:
    """Return the settings, the length and the batch size that a row states."""
    if not isinstance(content := {} if content is None else content, Mapping):
        raise UserError(f"{source} is {content!r}. Give settings, such as {{BASE_LR: 0.01}}.")
    counts = {k: parse(integer(1), content[k], k, source) for k in _COUNTS if k in content}
    batch_size = counts.pop("batch_size", None)
    if len(counts) > 1:
        raise UserError(f"{source} has epochs and batches. Leave out one of them.")
    return Overrides(_settings(content, options, source, folder), counts or None, batch_size)


def _settings(
    content: Mapping[str, Any], options: Iterable[str], source: str, folder: Path
) -> dict[str, Any]:
    """Return the settings, which are in capitals. Any other key must be one of `options`."""
    for key in content:
        if key not in options and not str(key)[:1].isupper():
            raise UserError(f"{source}: {unknown('the key', key, options)} A setting has capitals.")
    settings = {key: value for key, value in content.items() if key not in options}
    if "SEED" in settings:
        raise UserError(f"{source} sets SEED. Give the study's `seeds` in its place.")
    return Layer(settings, source, folder).parsed()


def _seeds(content: Mapping[str, Any], source: str) -> list[int]:
    if not isinstance(seeds := content.get("seeds", N_SEEDS), list):
        return list(range(parse(integer(1, below=1000), seeds, "seeds", source)))
    seeds = parse(list_of(integer(0, below=2**31)), seeds, "seeds", source)
    if not seeds or len(set(seeds)) < len(seeds):
        raise UserError(f"{source}: seeds is {seeds}. Give a count, or different seeds.")
    return seeds


def _against(content: Mapping[str, Any], rows: Mapping[str, Row], source: str) -> str:
    """Return the row to compare with. By default it is the single tasks, or else the first."""
    if not (shown := [name for name, row in rows.items() if row.shown]):
        raise UserError(f"{source} shows no row. Take `shown: false` out of one.")
    usual = next((name for name in shown if rows[name].alone), shown[0])
    if (name := parse(text, content.get("against"), "against", source) or usual) not in shown:
        raise UserError(f"{source}: against: {unknown('the shown row', name, shown)}")
    return name


def _with_epochs(row: Row, epochs: int) -> Row:
    by_task = {task: replace(changes, length=None) for task, changes in row.by_task.items()}
    return replace(row, changes=replace(row.changes, length={"epochs": epochs}), by_task=by_task)


def default_study(experiment: ExperimentFile, pretraining: int | None = None) -> Study:
    """Return the study of each task alone, and of all tasks with each fusion.

    With `pretraining`, every row goes on from first runs of that many epochs.
    """
    rows = [Row(SINGLE, alone=True)]
    for name in reversed(FUSIONS):
        settings = {"MODEL.FUSION": name}
        if name == "unite":
            for source in CONTEXT_SOURCES:
                changes = Overrides(settings | {"MODEL.CONTEXT_FROM": source})
                rows.append(Row(f"unite-{source}", changes))
        elif name != SEPARATE_TRUNKS:  # which would only repeat the single tasks
            rows.append(Row(name, Overrides(settings)))
    if pretraining:
        length, one_trunk = {"epochs": pretraining}, f"{ONE_TRUNK}-first"
        rows = [
            Row("first", Overrides(length=length), alone=True, shown=False),
            Row(
                one_trunk,
                Overrides({"MODEL.FUSION": ONE_TRUNK}, length),
                shown=False,
                folder_name=f"{ONE_TRUNK}-{{seed}}-first",
            ),
            *(replace(r, start_from=one_trunk if r.name == ONE_TRUNK else "first") for r in rows),
        ]
    names = [row.name for row in rows]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"The fusion layer {twice[0]} is named as another row is. Rename it.")
    by_name = dict(zip(names, rows, strict=True))
    return Study(experiment, by_name, list(range(N_SEEDS)), SINGLE, SINGLE)
