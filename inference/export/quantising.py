"""Quantising an ONNX file to int8, and comparing both files' scores and latencies."""

import statistics
import time
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from unite.building import build, splits
from unite.data.frames import spread
from unite.data.sampling.samples import Samples, collate, unpack
from unite.data.sources.bands import network_input
from unite.inference.export.deployable import Form
from unite.inference.export.export_check import as_batches
from unite.inference.export.exported import Runner, onnx_runner
from unite.inference.export.pairs import insert_pairs, part_pairs_from_concats
from unite.inference.held_out import validates_whole_images
from unite.inference.trained import Trained, exported_predictor
from unite.tasks.intervals import stored_intervals
from unite.tasks.measures import held_out_by_task
from unite.utils.errors import UserError
from unite.utils.logs import log, quiet_log
from unite.utils.progress import track

_N_CALIBRATING, _N_SCORED, _N_TIMED = 16, 100, 15
_LARGE_LOSS = 0.05  # of a task's headline metric
_AS_TENSORRT_NEEDS = {"ActivationSymmetric": True, "QuantizeBias": False}


def scored_samples(trained: Trained) -> Samples:
    """Return the validation samples that the int8 file is scored on."""
    try:
        with quiet_log():
            return splits.validation_samples(trained.cfg, seen=splits.seen_by(trained.record))
    except UserError as error:
        raise UserError(f"--int8 scores the file, and so needs the data set. {error}") from None


def quantise(source: Path, target: Path, trained: Trained, form: Form) -> None:
    """Write an int8 copy of the ONNX file `source`, with ranges from a few training views.

    It has quantise and dequantise pairs around a transformer's linear layers, or else around convs.
    """
    import onnx
    from onnxruntime import quantization

    model = onnx.load(source)
    trunk = trained.predictor.net.first_trunk()
    del model.graph.value_info[:]  # the quantiser infers shapes, and fails if these disagree
    shapes = {weight.name: weight.dims for weight in model.graph.initializer}
    with quiet_log():
        samples = splits.training_samples(trained.cfg, seed=0)
    frames = [
        network_input(samples.load(index)) for index in spread(samples.frames, _N_CALIBRATING)
    ]
    feeds = ({"image": form.encoded(batch).numpy()} for batch in as_batches(frames, form.size))
    if trunk.is_transformer:
        linear = {m.weight.shape[::-1] for m in trunk.modules() if isinstance(m, torch.nn.Linear)}
        layers = [
            node
            for node in model.graph.node
            if node.op_type == "MatMul" and tuple(shapes.get(node.input[1], ())) in linear
        ]
        insert_pairs(model, layers, feeds)
        return onnx.save(model, target)
    outputs = {task.n_outputs for task in trained.tasks.values()}
    inner = [  # skip the first conv and the output convs: they are few, and the most sensitive
        node.name
        for node in model.graph.node
        if node.op_type == "Conv" and (shape := shapes.get(node.input[1]))
        if shape[1] > 3 and shape[0] not in outputs
    ]
    quantization.quantize_static(
        model,
        target,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        op_types_to_quantize=["Conv"],
        nodes_to_quantize=inner,
        per_channel=True,
        reduce_range=True,  # a CPU without VNNI holds the sum of two products in 16 bits
        extra_options=_AS_TENSORRT_NEEDS,
    )
    part_pairs_from_concats(model := onnx.load(target))
    onnx.save(model, target)


@torch.no_grad()
def compare_files(
    files: Mapping[str, Path], trained: Trained, form: Form, samples: Samples
) -> dict[str, Any]:
    """Score and time each ONNX file, on validation frames that are spread over the set.

    The result's `measures` are the int8 file's own errors in shares and counts.
    """
    cfg = trained.cfg
    runners = {name: onnx_runner(path) for name, path in files.items()}
    window = cfg.INFERENCE.WINDOW
    predictors = {name: exported_predictor(cfg, run, form, window) for name, run in runners.items()}
    evaluators = {name: build.evaluator(cfg, len(samples)) for name in files}
    chosen = spread(samples.frames, _N_SCORED)
    for index in track(chosen, "scoring both files", "image"):
        (stack,) = unpack(collate([samples[0, index]]), trained.device)
        for name, evaluator in evaluators.items():
            evaluator.update_from(predictors[name], stack)
    image = as_batches([network_input(stack)[0]], form.size)[0]
    times = _milliseconds(runners, form.encoded(image))
    rows, intervals = {}, {}
    for name, evaluator in evaluators.items():
        metrics, details = evaluator.compute()
        intervals[name] = stored_intervals(details)
        rows[name] = {key: metrics[key] for task in trained.tasks.values() for key in task.summary}
        rows[name] |= {"milliseconds": times[name], "megabytes": files[name].stat().st_size / 1e6}
    _warn_of_losses(trained, *rows.values())
    timed = f"{image.shape[2]}×{image.shape[3]} pixels on {torch.get_num_threads()} threads"
    report = {"files": rows, "intervals": intervals, "scored_on": len(chosen), "timed_on": timed}
    held_out = held_out_by_task(trained.tasks, evaluators["int8"].state(), samples.frames)
    measures = {name: amounts.summary() for name, amounts in held_out.items()}
    return report | {"measures": measures if validates_whole_images(trained) else {}}


def _milliseconds(runners: Mapping[str, Runner], image: torch.Tensor) -> dict[str, float]:
    """Return each runner's median latency. They take turns, since a machine's speed drifts."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(_N_TIMED):
        for name, run in runners.items():
            start = time.perf_counter()
            run(image)
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(latencies) for name, latencies in times.items()}


def _warn_of_losses(trained: Trained, full: Mapping[str, Any], int8: Mapping[str, Any]) -> None:
    for task in trained.tasks.values():
        before, after = full[key := task.headline], int8[key]
        loss = before - after if key in task.larger_is_better else after - before
        if loss > _LARGE_LOSS * before:
            log.warning(
                "In int8, %s goes from %.3g to %.3g. If that is too much, leave out --int8.",
                *(key, before, after),
            )
    if int8["milliseconds"] > full["milliseconds"]:
        log.warning("On this CPU the int8 file is the slower one. Time both where they will run.")
