"""Running an exported file, and letting it stand in for the network that it was made from."""

import json
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from zlib import crc32

import torch
from torch import Tensor, nn

from unite.inference.export.deployable import Form, need_onnx
from unite.modules.predictor import Outputs, Predictor, resized_input
from unite.settings.migrations import upgrade_metadata
from unite.tasks import Task
from unite.utils.errors import UserError
from unite.utils.files import reading
from unite.utils.logs import log

Runner = Callable[[Tensor], Mapping[str, Tensor]]

_KEYS = ("settings", "input", "outputs", "step", "normal_axes")
# Not every file has these.
_LATER_KEYS = (
    *("plugins", "images", "window", "image_sizes", "features", "features_at"),
    *("fields_of_view", "measures"),
)
_MOST_PIXELS = 2**21  # limits the input's size, since a file gives all its outputs at once


def onnx_runner(path: Path | bytes) -> Runner:
    """Return a function that runs an ONNX file, or its content, on the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads must not spin, because torch needs the CPU next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(image: Tensor) -> dict[str, Tensor]:
        outputs = session.run(names, {"image": image.numpy()})
        return dict(zip(names, map(torch.from_numpy, outputs), strict=True))

    return run


def save_onnx(model: Any, metadata: Mapping[str, str], path: Path) -> None:
    """Save an ONNX model with its metadata and a checksum, which the format itself lacks."""
    import onnx

    onnx.helper.set_model_props(model, {**metadata, "checksum": _checksum(model)})
    path.write_bytes(model.SerializeToString())


def _checksum(model: Any) -> str:
    return str(crc32(model.graph.SerializeToString()))


def open_exported(path: Path) -> tuple[Runner, dict[str, Any]]:
    """Open an .onnx or .pt2 file. Return a function that runs it, and its metadata."""
    if as_onnx := path.suffix.lower() == ".onnx":
        need_onnx()
    remedy = "It is damaged or changed, or needs the versions that wrote it. Export the model again"
    with reading(path, "a model", remedy):
        run, texts = (_open_onnx if as_onnx else _open_pt2)(path)
    if not all(map(texts.get, _KEYS)):
        raise UserError(f"{path} does not hold a model's settings. Export it with this unite.")
    present = [key for key in (*_KEYS, *_LATER_KEYS) if texts.get(key)]
    return run, upgrade_metadata({key: json.loads(texts[key]) for key in present})


def _open_onnx(path: Path) -> tuple[Runner, dict[str, str]]:
    import onnx

    model = onnx.load_from_string(path.read_bytes())
    texts = {entry.key: entry.value for entry in model.metadata_props}
    if "checksum" in texts and texts["checksum"] != _checksum(model):
        raise ValueError("it fails its checksum")
    return onnx_runner(path), texts


def _open_pt2(path: Path) -> tuple[Runner, dict[str, str]]:
    with path.open("rb") as file:
        if zipfile.ZipFile(file).testzip():
            raise ValueError("it fails its checksum")
        file.seek(0)
        program = torch.export.load(
            file, extra_files=(texts := dict.fromkeys((*_KEYS, *_LATER_KEYS), ""))
        )
    return program.module(), texts


def inner_runner(path: Path, name: str, form: Form) -> Callable[[Tensor], Tensor | None]:
    """Return a function that runs a file on an RGB image, and gives the graph's tensor `name`.

    It gives None if the graph has no such tensor. The file is opened at the first call.
    """
    opened = cache(
        lambda: (_inner_onnx if path.suffix.lower() == ".onnx" else _inner_pt2)(path, name)
    )
    return lambda image: opened()(form.encoded(image)).get(name)


def _inner_onnx(path: Path, name: str) -> Runner:
    import onnx

    model = onnx.load_from_string(path.read_bytes())
    if any(name in node.output for node in model.graph.node):
        model.graph.output.add(name=name)
    return onnx_runner(model.SerializeToString())


def _inner_pt2(path: Path, name: str) -> Runner:
    module: Any = _open_pt2(path)[0]

    def run(image: Tensor) -> dict[str, Tensor]:
        kept = {}

        class Keeping(torch.fx.Interpreter):
            def run_node(self, n: torch.fx.Node) -> Any:
                value = super().run_node(n)
                if n.name == name:
                    kept[name] = value
                return value

        Keeping(module).run(image)
        return kept

    return run


class ExportedPredictor(Predictor):
    """A predictor for a file that resizes its input, which it leaves to the file where it can."""

    def strips(self, image: Tensor) -> Iterator[tuple[slice, Outputs]]:
        if not self.zoom:
            sides = zip(self.view(image[:1, :1]).shape[2:], self.window, strict=True)
            if all(limit < 0 or side <= limit for side, limit in sides):
                return self.zoomed((1, 1), (-1, -1)).strips(image)
        return super().strips(image)


class ExportedNet(nn.Module):
    """An exported file that acts as a network: its outputs lead to the file's predictions."""

    def __init__(self, run: Runner, form: Form, tasks: Mapping[str, Task], short_side: int) -> None:
        super().__init__()
        self._run = lambda image: run(image)  # a .pt2's module would refuse `eval`
        self._form, self._tasks, self._short_side = form, tasks, short_side
        self._warned = False

    def head_outputs(self, view: Tensor, frozen: None = None) -> dict[str, Tensor]:
        results = [self._run(self._form.encoded(self._fitted(image[None]))) for image in view]
        outputs = {key: torch.cat([result[key] for result in results]) for key in results[0]}
        return {
            name: _as_logits(outputs[name], outputs[f"{name}_confidence"], task.n_outputs)
            if self._form.class_ids and task.class_names
            else task.undo_postprocess(outputs[name])
            for name, task in self._tasks.items()
        }

    def _fitted(self, image: Tensor) -> Tensor:
        height, width = size = image.shape[2], image.shape[3]
        if self._form.size:
            size = self._form.size
            if abs(size[0] * width / (size[1] * height) - 1) > 0.05 and not self._warned:
                self._warned = True
                log.warning(
                    "The file takes %d×%d pixels, so images of other shapes are stretched.", *size
                )
        elif self._short_side and height * width > _MOST_PIXELS:  # the file would shrink it anyway
            scale = max((_MOST_PIXELS / height / width) ** 0.5, self._short_side / min(size))
            size = round(height * min(scale, 1)), round(width * min(scale, 1))
        if size == (height, width):
            return image
        return resized_to_levels(image, size)


def resized_to_levels(image: Tensor, size: Sequence[int]) -> Tensor:
    """Resize a batch of images, and round its RGB to the whole numbers that a file may need."""
    image = resized_input(image, size)
    return torch.cat([image[:, :3].round(), image[:, 3:]], 1)


def _as_logits(ids: Tensor, confidence: Tensor, n_classes: int) -> Tensor:
    """Build logits from class ids and confidence. The other classes share the rest equally."""
    rest_logit = ((1 - confidence) / max(n_classes - 1, 1)).clamp(min=1e-9).log()[:, None]
    top_logit = torch.maximum(confidence.log()[:, None], rest_logit + 1e-5)
    return rest_logit.repeat(1, n_classes, 1, 1).scatter_(1, ids[:, None].long(), top_logit)
