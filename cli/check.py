"""unite check"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from . import options
from .trial_folder import settings_of

_SHEET_ROWS = 8


@click.command()
@options.experiment
@click.option(
    "--sheet",
    type=options.OutputFile(".png"),
    metavar="FILE.png",
    help="Draw some augmented training samples with their labels.",
)
@options.assignments
@options.as_json
def check(
    experiment: Path, sheet: Path | None, assignments: tuple[str, ...], as_json: bool
) -> None:
    """Read every file of EXPERIMENT's data set, and list every problem."""
    cfg = settings_of(experiment, assignments)
    from data.frames import spread
    from experiments import build, sets
    from utils.devices import reuse_freed_memory
    from utils.errors import UserError
    from utils.outputs import replacing
    from utils.results import to_json
    from utils.sheet import draw_sheet

    reuse_freed_memory()
    survey = sets.survey(cfg)
    found = {"problems": survey.problems, "warnings": survey.warnings, "splits": survey.splits}
    click.echo(to_json(found) if as_json else "\n".join(_lines(found)))
    if count := len(survey.problems):
        raise UserError(
            f"The data set has {count} {'problem' if count == 1 else 'problems'}. "
            f"The first: {survey.problems[0]}"
        )
    if sheet:
        samples = sets.training_samples(cfg, seed=0)
        shown = [samples.load(index) for index in spread(samples.frames, _SHEET_ROWS)]
        with replacing(sheet) as path:
            draw_sheet(build.tasks(cfg), [s["image"] for s in shown], labels=shown).save(path)
        click.echo(f"Picture: {sheet}", err=as_json)


def _lines(found: Mapping[str, Any]) -> Iterator[str]:
    shares: dict[str, dict[str, float]] = {}
    for split, summary in found["splits"].items():
        yield f"{split}: {summary['images']} images"
        for task, own in summary["tasks"].items():
            yield (
                f"  {task:<8} {own['labelled_images']} labelled, "
                f"{own['valid_pixel_percent']:.1f}% of all pixels valid"
            )
            if own.get("absent_classes"):
                yield f"  {'':<8} absent: {', '.join(own['absent_classes'])}"
            for name, share in own.get("class_percent", {}).items():
                shares.setdefault(name, {})[split] = share
    if shares:
        yield "\n" + "".join(f"{split + ' %':>8}" for split in next(iter(shares.values())))
        for name, by_split in shares.items():
            yield "".join(f"{share:8.2f}" for share in by_split.values()) + f"  {name}"
    yield ""
    yield from (f"Warning: {warning}" for warning in found["warnings"])
    yield from (f"Problem: {problem}" for problem in found["problems"])
    if not found["problems"]:
        yield "No problems."
