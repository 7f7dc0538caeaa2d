"""Writing a model that runs without this project."""

import copy
import io
import json
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_structure

from unite.building import build
from unite.data.sources.photos import stretched
from unite.inference.export import export_check, quantising
from unite.inference.export.deployable import FEATURES, INPUTS, Deployable, Form, InHalf, need_onnx
from unite.inference.export.exported import Runner, onnx_runner, save_onnx
from unite.inference.held_out import held_out_measures
from unite.inference.trained import Trained, checkpoint_path, load_trained
from unite.modules import Predictor
from unite.modules.descriptors import described_stage
from unite.modules.predictor import resized_side
from unite.modules.trunks.timm_models import TimmTrunk
from unite.settings.arguments import Place, check_counts
from unite.settings.layers import Layer, flatten, nest
from unite.settings.schema import FOLDER, has
from unite.storage.checkpoint import read_checkpoint
from unite.tasks import Task
from unite.utils.atomic import replacing, save_whole
from unite.utils.errors import UserError
from unite.utils.logs import log
from unite.utils.text import to_json

_ONNX_BYTES = 2 * 10**9
_EXAMPLE_SIZE = (277, 341)
_FIRST_OPSET = 18  # the earliest that torch writes
_USUAL_OPSET = 20  # the latest that TensorRT 10.1 reads


def export_run(
    run: Place, best: bool, layer: Layer, tasks: list[str], form: Form, path: Path
) -> dict[str, Any]:
    """Check the options, write the file, and return what `unite.export` describes."""
    if form.input not in INPUTS or (form.size and len(form.size) != 2):
        raise UserError(f"input must be one of {', '.join(INPUTS)}, and size a height and a width.")
    check_counts(opset=form.opset)
    if form.size:
        check_counts(least=32, height=form.size[0], width=form.size[1])
    if path.suffix.lower() == ".pth":
        if form != Form() or tasks or layer.parsed().keys() - {"PLUGINS"}:
            raise UserError("A .pth file is the model as it was trained. Leave out the options.")
        checkpoint = read_checkpoint(checkpoint_path(run, best))
        if path.resolve().is_relative_to(checkpoint.path.resolve()):
            raise UserError(f"{path} is in the checkpoint itself. Give --out another place.")
        checkpoint.save_model(path)
        return {"checked_on": "", "differences": {}, "units": {}}
    layers = [layer, Layer({"MTL.TASKS": tasks} if tasks else {}, "--task")]
    trained = load_trained(checkpoint_path(run, best), torch.device("cpu"), layers, fast=False)
    return _export_trained(trained, form, path)


def _export_trained(trained: Trained, form: Form, path: Path) -> dict[str, Any]:
    """Export a model. Return how far each task differs in the file, and on which images."""
    record = trained.record
    samples = quantising.scored_samples(trained) if form.int8 else None
    scored = [entry for entry in record["history"] if entry["kind"] == "validation"]
    metadata = {
        "tasks": list(trained.tasks),
        "task_kinds": {name: task.kind for name, task in trained.tasks.items()},
        "class_names": trained.class_names,
        "task_class_names": trained.task_class_names,
        "normal_protocol": trained.cfg.NORMAL_PROTOCOL,
        "normal_axes": trained.normal_axes,
        "input_stretch": trained.cfg.INPUT_STRETCH,
        "input_bands": trained.cfg.INPUT_BANDS,
        "input_short_side": trained.cfg.INPUT_SHORT_SIDE,
        "focal_length": record["focal_length"],
        "fields_of_view": record["fields_of_view"],
        **_scale_metadata(trained, form),
        "plugins": record["plugins"],
        "images": record["images"],
        "step": record["step"],
        "scores": {k: v for k, v in scored[-1].items() if k != "kind"} if scored else None,
        "measures": _measures_that_hold(trained, form),
        "settings": _without_paths(flatten(trained.cfg)),
    }
    frames, source = export_check.real_frames(trained.cfg)
    if not form.size:
        log.info("Tracing the model for every size takes a minute or more.")
    predictor = build.predictor(trained.cfg, trained.predictor.net, windows=False)
    write = partial(export_model, predictor, trained.tasks, metadata, form=form, frames=frames)
    units = {name: task.disagreement_unit for name, task in trained.tasks.items()}
    report: dict[str, Any] = {"checked_on": f"{len(frames)} {source}", "units": units}
    if samples is None:
        return report | {"differences": write(path)}
    with replacing(path) as small:
        report["differences"] = write(full := small.with_name(f"float-{path.name}"))
        with _quietly():
            quantising.quantise(full, small, trained, form)
        report |= quantising.compare_files({"float32": full, "int8": small}, trained, form, samples)
        _describe_quantised(small, full, report, report.pop("measures"))
    return report


def _measures_that_hold(trained: Trained, form: Form) -> dict[str, Any]:
    """Return the held-out errors, unless the file would cut or resize those images otherwise."""
    return {
        name: measures
        for name, measures in held_out_measures(trained)[0].items()
        if name in trained.tasks and (not form.size or measures["size"] == [*form.size])
    }


def _scale_metadata(trained: Trained, form: Form) -> dict[str, Any]:
    """Return the entries that say how to cut a raster into inputs of the file."""
    cfg, sizes = trained.cfg, trained.image_sizes
    scale = sizes and sizes.scale(cfg.INPUT_SHORT_SIDE)
    if scale and form.size:  # the file may resize its one size
        scale *= min(form.size) / resized_side(
            form.size, cfg.INPUT_SHORT_SIDE, cfg.INFERENCE.WINDOW
        )
    # The summary is of views at the training's size.
    has_summary = build.zoom(cfg) in cfg.INFERENCE.SCALES and not trained.has_another_short_side
    return {
        "window": form.size or trained.window((sys.maxsize, sys.maxsize)),
        "scale": scale,
        "pixel_size": sizes.pixel_size / scale if sizes and sizes.pixel_size and scale else None,
        "image_sizes": sizes and sizes._asdict(),
        "features": trained.record["features"] if has_summary else [],
    }


def _without_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Blank the paths in the settings, so that a shared file reveals no local folders."""
    paths = [key for key, value in settings.items() if has(key, FOLDER) and isinstance(value, str)]
    return nest(
        {**settings, **dict.fromkeys(paths, ""), "MTL.WEIGHT_PER_TASK": ["random"], "PLUGINS": []}
    )


def _describe_quantised(
    path: Path, full: Path, report: Mapping[str, Any], measures: Mapping[str, Any]
) -> None:
    import onnx

    texts = {entry.key: entry.value for entry in onnx.load(full).metadata_props}
    scores = {key: report[key] for key in ("files", "scored_on", "timed_on")}
    save_onnx(
        onnx.load(path), texts | {"int8": to_json(scores), "measures": to_json(measures)}, path
    )


def export_model(
    predictor: Predictor,
    tasks: Mapping[str, Task],
    metadata: Mapping[str, Any],
    path: Path,
    form: Form = Form(),  # noqa: B008
    frames: Sequence[Tensor] = (),
) -> dict[str, float]:
    """Write the file, and return each task's difference from the model.

    A file that fails this check is not kept.
    """
    _refuse_the_impossible(predictor, as_onnx := path.suffix.lower() == ".onnx", form)
    to_export = predictor.eval().requires_grad_(False)
    stretch, n_bands = metadata.get("input_stretch", False), len(metadata.get("input_bands", ()))
    if n_bands and form.input != "float":
        raise UserError("A model with INPUT_BANDS takes floats. Leave out --input.")
    if form.float16:
        to_export = copy.deepcopy(predictor)
        to_export.add_module("net", InHalf(to_export.net))
    stage = _described_call(to_export, metadata) if metadata.get("features") else None
    model = Deployable(to_export, tasks, form, stretch, stage).eval()
    described = {"input": form.describe_input(stretch), "outputs": model.describe_outputs()}
    texts = {
        key: json.dumps(json.loads(to_json(v))) for key, v in {**metadata, **described}.items()
    }
    count, size = (1, form.size) if form.size else (2, _EXAMPLE_SIZE)
    example = form.encoded(torch.zeros(count, 3 + n_bands, *size))
    free = dict.fromkeys(form.free_axes, torch.export.Dim.DYNAMIC)
    with replacing(path) as file:
        with _quietly():
            program = _traced(model, example, free)
            program.example_inputs = None
            if as_onnx:
                run = _write_onnx(program, list(described["outputs"]), texts, file, form)
            else:
                run = _write_pt2(program, list(described["outputs"]), texts, file)
        batches = export_check.as_batches(
            frames or export_check.rendered_frames(n_bands), form.size
        )
        return export_check.disagreements(
            lambda image: predictor(stretched(image) if stretch else image),
            run,
            tasks,
            form,
            batches,
        )


def _described_call(predictor: Predictor, metadata: Mapping[str, Any]) -> tuple[nn.Module, int]:
    """Return the stage that describes a view, and which of its calls is for the unchanged one."""
    net: Any = predictor.net.net if isinstance(predictor.net, InHalf) else predictor.net
    averaged = metadata["settings"]["INFERENCE"]
    scales = averaged["SCALES"]
    call = (scales.index(1) if scales[1:] else 0) * (1 + averaged["MIRROR"])
    return net.first_trunk().stages[described_stage(net)], call


def _has_features(program: Any, names: Sequence[str]) -> bool:
    return len(program.graph_signature.user_outputs) > len(names)


def _traced(model: Deployable, example: Tensor, free_axes: Mapping[int, Any]) -> Any:
    try:
        return torch.export.export(model, (example,), dynamic_shapes=(free_axes or None,))
    except Exception as error:  # a plug-in's or timm's code may fail in any way
        if isinstance(error, MemoryError) or not free_axes:
            raise
        raise UserError(
            f"This model cannot be traced for images of every size ({type(error).__name__}). "
            "Export it for one, with --size HEIGHT WIDTH."
        ) from None


def _refuse_the_impossible(predictor: Predictor, as_onnx: bool, form: Form) -> None:
    if torch.__version__ < "2.9":
        raise UserError(f"Exporting needs torch 2.9 or later, not {torch.__version__}. Upgrade it.")
    if form.opset and not as_onnx:
        raise UserError("--opset is ONNX's. Leave it out, or export an .onnx file.")
    if form.opset and form.opset < _FIRST_OPSET:
        raise UserError(f"--opset must be {_FIRST_OPSET} or later, since torch writes no earlier.")
    if form.int8 and (form.float16 or not as_onnx):
        raise UserError("--int8 needs an .onnx file, and no --float16. Leave one of them out.")
    trunk = predictor.net.first_trunk()
    if isinstance(trunk, TimmTrunk) and trunk.is_transformer and not form.size:
        raise UserError("timm's transformers export for one size. Add --size HEIGHT WIDTH.")
    if as_onnx:
        need_onnx()
    size = sum(p.nbytes for p in predictor.parameters()) / (2 if form.float16 else 1)
    if as_onnx and size >= _ONNX_BYTES:
        raise UserError("An ONNX file holds at most 2 GB, and this model has more. Export a .pt2.")


def _write_pt2(program: Any, names: Sequence[str], metadata: dict[str, str], path: Path) -> Runner:
    if _has_features(program, names):
        *outputs, features = (node := program.graph.output_node()).args[0]
        node.args = (tuple(outputs),)
        program.graph_module.recompile()
        program.graph_signature.output_specs.pop()
        program.module_call_graph[0].signature.out_spec = tree_structure(dict.fromkeys(names, 0))
        metadata = metadata | {"features_at": json.dumps(features.name)}
    save_whole(lambda file: torch.export.save(program, file, extra_files=metadata), path)
    with path.open("rb") as file:
        return torch.export.load(file).module()


def _write_onnx(
    program: Any, names: Sequence[str], metadata: dict[str, str], path: Path, form: Form
) -> Runner:
    options: dict[str, Any] = {
        "input_names": ["image"],
        "output_names": [*names, FEATURES] if _has_features(program, names) else names,
        "opset_version": form.opset or _USUAL_OPSET,
    }
    options["dynamic_shapes"] = None if form.size else (form.free_axes,)
    refusal = UserError(
        f"This model cannot be written in opset {form.opset} and run. Leave out --opset, or give "
        f"{_FIRST_OPSET} to {_USUAL_OPSET}."
    )
    try:
        onnx: Any = torch.onnx.export(program, verbose=False, **options)
        if form.opset not in (None, onnx.model.opset_imports[""]):
            raise refusal
        for node in onnx.model.graph.all_nodes():
            node.metadata_props.clear()  # these hold stack traces, with this machine's paths
        if _has_features(program, names):
            metadata = metadata | {"features_at": json.dumps(onnx.model.graph.outputs.pop().name)}
        save_onnx(onnx.model_proto, metadata, path)
        return onnx_runner(path)
    except Exception as error:  # the converters and the runtime raise many exception types
        if form.opset and not isinstance(error, OSError | MemoryError):
            raise refusal from None
        raise


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporters' logs, warnings and prints, which concern only their internals."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    logging.root.addHandler(held := logging.NullHandler())  # or `logging.info` would add its own
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
        logging.root.removeHandler(held)
