"""Writing a model that runs without this project, and checking the file against the model."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unite.data.photos import stretched
from unite.inference.trained import load_trained
from unite.modules import Predictor
from unite.settings import build
from unite.settings.layers import Layer
from unite.tasks import Task
from unite.utils.errors import RunError, UserError
from unite.utils.whole_files import replacing

TOLERANCE = 1e-3

_ONNX_BYTES = 2 * 10**9
_EXAMPLE = (2, 3, 277, 341)
_CHECKS = ((1, 3, 97, 161), (3, 3, 150, 112))  # other batch sizes, and both orientations
Runner = Callable[[Tensor], Mapping[str, Tensor]]


class _Exported(nn.Module):
    def __init__(self, predictor: Predictor, tasks: Mapping[str, Task], stretch: bool) -> None:
        super().__init__()
        self.predictor, self._tasks, self._stretch = predictor, tasks, stretch

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        outputs = self.predictor(stretched(image) if self._stretch else image)
        return {name: task.finish(outputs[name]) for name, task in self._tasks.items()}


def export_checkpoint(checkpoint: Path, layer: Layer, path: Path) -> float:
    trained = load_trained(checkpoint, torch.device("cpu"), [layer], fast=False)
    metadata = {
        "tasks": list(trained.tasks),
        "task_kinds": {name: task.kind for name, task in trained.tasks.items()},
        "class_names": trained.class_names,
        "task_class_names": trained.task_class_names,
        "normal_protocol": trained.cfg.NORMAL_PROTOCOL,
        "input_stretch": trained.cfg.INPUT_STRETCH,
    }
    logging.getLogger("unite").info(
        "Tracing the model for every size. This takes a minute or more."
    )
    predictor = build.predictor(trained.cfg, trained.predictor.net, windows=False)
    return export_model(predictor, trained.tasks, metadata, path)


def export_model(
    predictor: Predictor, tasks: Mapping[str, Task], metadata: Mapping[str, Any], path: Path
) -> float:
    """Returns the file's greatest difference from the model. A file that fails is not kept."""
    write = _WRITERS[path.suffix.lower()]
    if torch.__version__ < "2.9":
        raise UserError(f"Exporting needs torch 2.9 or later, not {torch.__version__}. Upgrade it.")
    if write is _write_onnx and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("ONNX needs more packages. Run: pip install onnx onnxscript onnxruntime")
    if write is _write_onnx and sum(p.nbytes for p in predictor.parameters()) >= _ONNX_BYTES:
        raise UserError("An ONNX file holds at most 2 GB, and this model has more. Export a .pt2.")
    stretch = metadata.get("input_stretch", False)
    model = _Exported(predictor, tasks, stretch).eval().requires_grad_(False)
    with replacing(path) as partial:
        with _quietly():
            free = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
            program = torch.export.export(model, (_image(_EXAMPLE),), dynamic_shapes=(free,))
            program.example_inputs = None
            run = write(
                program, list(tasks), {k: json.dumps(v) for k, v in metadata.items()}, partial
            )
        return max(_difference(model, run, _image(shape)) for shape in _CHECKS)


def _write_pt2(program: Any, tasks: Sequence[str], metadata: dict[str, str], path: Path) -> Runner:
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files=metadata)
    with path.open("rb") as file:
        return torch.export.load(file).module()


def _write_onnx(program: Any, tasks: Sequence[str], metadata: dict[str, str], path: Path) -> Runner:
    import onnxruntime

    names = {0: "batch", 2: "height", 3: "width"}
    onnx = torch.onnx.export(
        program, input_names=["image"], output_names=tasks, dynamic_shapes=(names,), verbose=False
    )
    assert onnx is not None
    for node in onnx.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    onnx.model.metadata_props.update(metadata)
    onnx.save(path, external_data=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(image: Tensor) -> dict[str, Tensor]:
        outputs = session.run(list(tasks), {"image": image.numpy()})
        return dict(zip(tasks, map(torch.from_numpy, outputs), strict=True))

    return run


_WRITERS = {".onnx": _write_onnx, ".pt2": _write_pt2}


def _image(shape: Sequence[int]) -> Tensor:
    """Patches of colour under noise, which is more like a photo than noise alone."""
    generator = torch.Generator().manual_seed(0)
    colours = nn.functional.interpolate(
        torch.rand(*shape[:2], 5, 7, generator=generator), shape[2:]
    )
    return (215 * colours + 40 * torch.rand(*shape, generator=generator)).round()


def _difference(model: nn.Module, run: Runner, image: Tensor) -> float:
    """Relative to the largest value, where that is above 1."""
    written, worst = run(image), 0.0
    for name, expected in model(image).items():
        difference = float(
            (written[name] - expected).abs().max() / expected.abs().max().clamp(min=1)
        )
        if not difference <= TOLERANCE:
            raise RunError(
                f"The exported {name} differs from the model's by {difference:.2g} on a "
                f"{image.shape[2]}×{image.shape[3]} image, so it was not kept."
            )
        worst = max(worst, difference)
    return worst


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters' remarks are about their own workings."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
