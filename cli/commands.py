"""The subcommands: arguments in, results on standard output."""

import shlex
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

import unite
from unite.cli import options
from unite.cli.tables import (
    audit_lines,
    cache_lines,
    pick_lines,
    quantised_lines,
    survey_lines,
    totals_table,
)
from unite.utils.text import to_json

T = TypeVar("T")


def _show(work: Callable[[], T], as_text: Callable[[T], str]) -> None:
    """Print the result of `work`. If it raises an error with a partial result, print that."""
    try:
        click.echo(as_text(work()))
    except (unite.UserError, unite.RunError) as error:
        if error.result is not None:
            click.echo(as_text(error.result))
        raise


def _results(results: dict[str, Any], as_json: bool) -> None:
    from unite.cli.score_tables import as_table

    click.echo((to_json if as_json else as_table)(results))


@click.command()
@options.paths("folder", "DIR")
def init(folder: Path) -> None:
    """Write a trial folder, with the code and the recipes, for `det experiment create`."""
    click.echo(
        f"Wrote {unite.init(folder)}. To try it:\n\n    cd {shlex.quote(str(folder))}\n"
        "    unite train const.yaml --out runs/demo\n"
        "    det experiment create --local --test const.yaml ."
    )


@click.command()
@options.experiment
@options.path("--sheet", "FILE.png", "Where to draw labels over some training images.")
@options.settings
@options.as_json
def check(as_json: bool, **arguments: Any) -> None:
    """Read every file of a data set, and list every problem. EXPERIMENT may be its folder."""
    if not (arguments["sheet"] or as_json):
        arguments["sheet"] = Path(tempfile.mkdtemp(prefix="unite-check-"), "sheet.png")
    _show(
        lambda: unite.check(**arguments),
        to_json if as_json else lambda f: "\n".join(survey_lines(f)),
    )
    if arguments["sheet"]:
        click.echo(f"Picture: {arguments['sheet']}", err=as_json)


@click.command()
@options.experiment
@options.path("--out", "RUN", "The run folder. Without it, runs/NAME.")
@click.option("--minutes", type=float, metavar="N", help="Fit a data set's plan to this time.")
@options.epochs
@options.count("--batches", "Train for this many batches.")
@options.count("--batch-size", "The global batch size.")
@options.count("--seed", "The random seed.")
@options.slots
@click.option("--resume", is_flag=True, help="Go on from RUN's newest checkpoint.")
@options.path(
    "--from start_from", "EARLIER", "Start from this run, whatever its tasks and classes."
)
@options.settings
@options.as_json
def train(as_json: bool, **arguments: Any) -> None:
    """Train on this machine. No master is needed.

    EXPERIMENT is a data set's folder, for which unite plans the run, or a Determined YAML file.
    """
    run = unite.train(**arguments)
    out = arguments["out"] or run.path
    _results(run.results, as_json)
    click.echo("\n" + (run.path / "checkpoints.txt").read_text(encoding="utf-8"), err=as_json)
    click.echo(f"Run:     {out}\nPicture: {out / 'samples.png'}", err=as_json)


@click.command()
@options.paths("run", "RUN...", nargs=-1)
@options.best
@options.split
@options.count("--batch-size", "The global batch size.")
@options.slots
@click.option("--per-frame", is_flag=True, help="Also give each frame's scores.")
@options.trust
@options.settings
@options.as_json
def evaluate(run: tuple[Path, ...], as_json: bool, **arguments: Any) -> None:
    """Score a model, or several side by side. RUN is a run, a checkpoint or an exported file."""
    from unite.cli.score_tables import side_by_side

    if run[1:]:
        click.echo((to_json if as_json else side_by_side)(unite.evaluate(run, **arguments)))
    else:
        _results(unite.evaluate(run[0], **arguments), as_json)


@click.command()
@options.experiment
@options.paths("predictions")
@options.settings
@options.as_json
def score(as_json: bool, **arguments: Any) -> None:
    """Score saved predictions, from any model, on EXPERIMENT's validation set.

    PREDICTIONS holds seg/STEM.png, normal/STEM.npy and so on, as `predict` writes them.
    """
    _results(unite.score(**arguments), as_json)


@click.command()
@options.run
@options.paths("inputs", "IMAGE_FOLDER_OR_VIDEO...", nargs=-1)
@options.path("--out", "PREDICTIONS", "The folder to add the predictions to.", required=True)
@options.best
@click.option(
    "--overwrite",
    is_flag=True,
    help="Replace files of the same names in PREDICTIONS, but no polygons that you corrected.",
)
@click.option(
    "--format",
    "formats",
    metavar="NAME",
    multiple=True,
    help="csv adds tables of areas, counts and sizes. png writes depth in millimetres and normals "
    "as small PNGs, in place of arrays. overlay and confidence add pictures, coco and labelme add "
    "polygons to correct, geojson and gpkg add polygons on the map, and ply adds point clouds. A "
    "plug-in may add more. May be repeated.",
)
@click.option("--frames", is_flag=True, help="For a video, also write each frame's files.")
@options.zones
@options.slots
@options.trust
@options.settings
def predict(**arguments: Any) -> None:
    """Predict every task for images and videos. RUN is a run, a checkpoint or an exported file."""
    out = arguments["out"]

    def as_text(done: list[Path]) -> str:
        has_tables = done and ("csv" in arguments["formats"] or arguments["zones"])
        tables = f"{_tables(out, arguments['zones'])}\n" if has_tables else ""
        return f"{tables}Predicted {_counted(done)} into {out}"

    _show(lambda: unite.predict(**arguments), as_text)


@click.command()
@options.paths("source", "FOLDER")
@options.path("--out", "RESULTS", "The folder for the tables. It may be FOLDER.", required=True)
@click.option(
    "--overwrite",
    is_flag=True,
    help="Replace tables that you changed, or that are of other images.",
)
@options.zones
@options.settings
def measure(**arguments: Any) -> None:
    """Measure areas, counts and sizes, with no model.

    FOLDER is a labelled data set, or a folder of predictions, which you may have corrected.
    """
    unite.measure(**arguments, objects=False)
    click.echo(_tables(arguments["out"], arguments["zones"]))


def _tables(out: Path, zones: Path | None) -> str:
    """Return each class's totals from a folder's tables, and the paths of the other files."""
    from unite.inference.measure.sheets import IMAGES, OBJECTS, PAGE, TOTALS, ZONES
    from unite.measuring.tables import read_rows

    totals = totals_table(list(read_rows(out / TOTALS)))
    files = (IMAGES, OBJECTS, ZONES) if zones else (IMAGES, OBJECTS)
    paths = ", ".join(str(out / file) for file in files)
    return f"{totals}\n\nTables: {paths}\nPage:   {out / PAGE}"


@click.command()
@options.run
@options.path("--out", "FILE.onnx|.pt2|.pth", "Its suffix chooses the format.", required=True)
@options.best
@click.option(
    "--task", "tasks", metavar="NAME", multiple=True, help="Only this one. May be repeated."
)
@click.option(
    "--input",
    type=click.Choice(["float", "rgb8", "bgr8"]),
    help="B×3×H×W floats, or B×H×W×3 bytes as a camera gives them.",
)
@click.option(
    "--class-ids", is_flag=True, help="Class ids and their confidence, in place of logits."
)
@click.option("--size", type=int, nargs=2, metavar="HEIGHT WIDTH", help="One image, of this size.")
@click.option(
    "--float16", is_flag=True, help="Halve the weights. Inputs and outputs stay as they are."
)
@click.option(
    "--int8", is_flag=True, help="Quantise it, and score and time it beside the float one."
)
@options.count("--opset", "ONNX's opset.")
@options.settings
def export(**arguments: Any) -> None:
    """Write a model that runs without unite, or as .pth one file that unite opens."""
    result = unite.export(**arguments)
    click.echo(f"Wrote {arguments['out']}.")
    for name, gap in result["differences"].items():
        unit = result["units"][name]
        images = result["checked_on"]
        whose = "Before quantising, its" if arguments["int8"] else "Its"
        click.echo(f"{whose} {name} differs from the model's by {gap:.2g}{unit}, on {images}.")
    if arguments["int8"]:
        click.echo("\n".join(quantised_lines(result)))


@click.command()
@options.paths("runs", "RUN...", nargs=-1)
@options.path("--out", "FILE.html", "The page.", required=True)
@options.path("--baseline baselines", "RUN", "A single-task run for Δm: one a task.", multiple=True)
@options.best
@options.split
@options.settings
def report(**arguments: Any) -> None:
    """Write one self-contained page on a run, on several side by side, or on a study."""
    for name, gain in unite.report(**arguments).items():
        click.echo(f"Δm of {name}: {gain:+.2f}%")
    click.echo(f"Report: {arguments['out']}")


@click.command()
@options.experiment
@options.path("--out", "FOLDER", "For the runs. The same command goes on from them.", required=True)
@click.option(
    "--rows", metavar="A,B", multiple=True, help="Only these rows, and those that they need."
)
@options.count("--seeds", "Runs of each row. Without it, the study's seeds, or 3.")
@options.count("--jobs", "Runs at a time.")
@options.count("--pretrain", "First train each task alone for N epochs, and start all from there.")
@click.option("--master", metavar="URL", help="Train on this Determined master, and pull the runs.")
@options.epochs
@options.settings
@options.as_json
def compare(as_json: bool, rows: tuple[str, ...], **arguments: Any) -> None:
    """Train the rows of a study at several seeds, and tabulate them.

    EXPERIMENT is a study file, or an experiment, whose rows are each task alone and each fusion.
    """
    from unite.studies.table_files import as_markdown

    names = [name.strip() for listed in rows for name in listed.split(",")]
    _show(partial(unite.compare, rows=names, **arguments), to_json if as_json else as_markdown)


@click.command()
@options.experiment
@options.path(
    "--out", "FOLDER", "For the trials. The same command goes on from them.", required=True
)
@options.count("--jobs", "Trials at a time. Without it, one for each GPU.")
@click.option("--tpe", is_flag=True, help="Draw settings near those of the good trials so far.")
@options.settings
@options.as_json
def search(as_json: bool, **arguments: Any) -> None:
    """Run EXPERIMENT's grid, random or ASHA search on this machine. No master is needed."""
    from unite.cli.search_tables import search_table

    click.echo((to_json if as_json else search_table)(unite.search(**arguments)))
    out = arguments["out"]
    click.echo(f"\nRecipe: {out / 'best.yaml'}\nPage:   {out / 'search.html'}", err=as_json)


@click.command()
@click.argument("experiment", type=int, metavar="NUMBER")
@options.path("--out", "FOLDER", "The same command adds what is new to it.", required=True)
@click.option("--master", metavar="URL", help="Without it, the master that `det` uses.")
@options.as_json
def pull(as_json: bool, **arguments: Any) -> None:
    """Copy an experiment's history and checkpoints from a Determined master, even while it runs."""
    describe = to_json if as_json else partial(_pulled_text, arguments["out"])
    _show(lambda: unite.pull(**arguments), describe)


def _pulled_text(out: Path, result: dict[str, Any]) -> str:
    from unite.cli.search_tables import search_table

    state = result["state"]
    lines = []
    if state != "completed":
        state += f", at {result['progress']:.0%}"
    if result["search"]:
        lines += [search_table(result["search"]), "", f"Page:   {out / 'search.html'}"]
        if (out / "best.yaml").exists():
            lines.append(f"Recipe: {out / 'best.yaml'}")
    elif result["trials"]:
        (trial,) = result["trials"]
        lines.append(f"Trial {trial['trial']}: {trial['state']}, at step {trial['steps']}.")
        if trial["reason"]:
            lines.append(trial["reason"])
        if trial["checkpoint_step"] is not None:
            lines += ["", (out / "checkpoints.txt").read_text(encoding="utf-8")]
        lines.append(f"Run: {out}")
    heading = f"Experiment {result['experiment']}: {state}."
    return "\n".join([f"{heading} New checkpoints: {result['new_checkpoints']}.", *lines])


@click.command()
@options.experiment
@options.count("--count", "How many frames to list for each task.")
@options.path("--out", "FILE.html", "The page.", show_default=True)
@options.settings
@options.as_json
def audit(as_json: bool, **arguments: Any) -> None:
    """List the labels that are probably wrong, in every split, and show them on a page."""
    suspects = unite.audit(**arguments)
    click.echo(to_json(suspects) if as_json else "\n".join(audit_lines(suspects)))
    click.echo(f"Page: {arguments['out']}", err=as_json)


@click.command()
@options.experiment
@options.path("--run", "RUN", "A trained model, whose guesses and doubts then count too.")
@options.count("--port", "The port, as for an SSH tunnel. Without it, any.")
@options.settings
def label(**arguments: Any) -> None:
    """Label single points in a browser. Each answer goes into the data set's points.csv."""
    unite.label(**arguments)


@click.command()
@options.experiment
@options.count("--images", "Pick N photos to outline. EXPERIMENT is then a trained run.")
@options.count("--count", "How many points to choose, without --images.")
@options.path("--run", "RUN", "A trained model, whose doubts then count too.")
@options.path(
    "--out",
    "PATH",
    "The folder for the photos, in place of DATA/corrections. Or a .json file for the points, "
    "which are otherwise printed.",
)
@options.settings
def suggest(**arguments: Any) -> None:
    """Choose photos to outline next, or points for another tool to ask about."""
    asked = unite.suggest(**arguments)
    if arguments["images"]:
        click.echo("\n".join(pick_lines(asked, bool(arguments["out"]))))
        return
    if not arguments["out"]:
        click.echo(to_json(asked))
    images = len({question["image"] for question in asked})
    click.echo(f"Chose {len(asked)} points in {images} images.", err=not arguments["out"])


@click.command()
@options.paths("predictions", "FOLDER")
@click.argument("images", metavar="[IMAGE...]", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Accept every prediction in FOLDER.")
def accept(**arguments: Any) -> None:
    """Accept predictions as right, so that they are labels although you have changed nothing.

    FOLDER is a data set, a folder of predictions, or one predicted file. IMAGE is an image's name.
    """
    if not (accepted := unite.accept(**arguments)):
        return click.echo(f"{arguments['predictions']} holds no untouched predictions.")
    for one in accepted:
        click.echo(f"Accepted {one['image']}, in {one['file']}")


@click.command()
@click.argument("folder", type=Path, metavar="[DIR]", required=False)
@click.option("--clear", is_flag=True, help="Remove all cached features.")
@options.as_json
def cache(as_json: bool, **arguments: Any) -> None:
    """Show or clear the feature cache. DIR is a run's CACHE.DIR, if it set one."""
    contents = unite.cache(**arguments)
    click.echo(to_json(contents) if as_json else "\n".join(cache_lines(contents)))


def _counted(inputs: list[Path]) -> str:
    """Count the inputs in words, such as "3 images and 1 video"."""
    from unite.utils.files import VIDEO_SUFFIXES

    kinds = Counter("video" if p.suffix.lower() in VIDEO_SUFFIXES else "image" for p in inputs)
    counts = [f"{n} {kind}s" if n > 1 else f"{n} {kind}" for kind, n in kinds.items()]
    return " and ".join(counts) or "0 images"


COMMANDS = [init, check, label, suggest, accept, audit, train, search, compare, pull]
COMMANDS += [evaluate, score, predict, measure, export, report, cache]
