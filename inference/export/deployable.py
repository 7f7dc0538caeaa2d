"""The model as it is exported: its input, its outputs, and the metadata that describes both."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from unite.data.sources.photos import stretched
from unite.modules import Predictor
from unite.tasks import Task
from unite.tasks.seg import confidence_of
from unite.utils.extras import require

FEATURES = "_described_map"
INPUTS = ("float", "rgb8", "bgr8")


@dataclass(frozen=True)
class Form:
    """The options of an exported file: its input, its outputs and its precision."""

    input: str = "float"
    class_ids: bool = False
    size: tuple[int, int] | None = None
    float16: bool = False
    opset: int | None = None
    int8: bool = False

    @staticmethod
    def described_by(input: Mapping[str, Any], class_ids: bool) -> "Form":
        """Rebuild, from a file's metadata, the options that are needed to run the file."""
        kind = "float" if input["dtype"] == "float32" else f"{input['channels'].lower()}8"
        return Form(kind, class_ids, input["size"] and tuple(input["size"]))

    def encoded(self, image: Tensor) -> Tensor:
        """Convert a B×3×H×W RGB batch to the file's input layout and dtype."""
        if self.input == "float":
            return image.float().contiguous()
        image = image.round() if image.is_floating_point() else image
        return (image.flip(1) if self.input == "bgr8" else image).byte().movedim(1, 3).contiguous()

    @property
    def free_axes(self) -> dict[int, str]:
        """Return the names of the input's dynamic axes, by index."""
        height = 2 if self.input == "float" else 1
        return {} if self.size else {0: "batch", height: "height", height + 1: "width"}

    def describe_input(self, stretch: bool) -> dict[str, Any]:
        plain = self.input == "float"
        return {
            "name": "image",
            "layout": "NCHW" if plain else "NHWC",
            "dtype": "float32" if plain else "uint8",
            "channels": "BGR" if self.input == "bgr8" else "RGB",
            "range": "any: each image is stretched to its own" if stretch else [0, 255],
            "size": self.size,
        }


class Deployable(nn.Module):
    """The module that is exported: input conversion, the predictor, and postprocessing.

    With `described`, a stage of the trunk and the number of one of its calls, the last output is
    that call's map. The writer notes its name, and takes it out of the file's outputs.
    """

    def __init__(
        self,
        predictor: Predictor,
        tasks: Mapping[str, Task],
        form: Form,
        stretch: bool,
        described: tuple[nn.Module, int] | None = None,
    ) -> None:
        super().__init__()
        self.predictor, self._tasks, self._form, self._stretch = predictor, tasks, form, stretch
        self._described = described

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        if self._form.input != "float":
            image = image.float().permute(0, 3, 1, 2).contiguous()
            image = image.flip(1) if self._form.input == "bgr8" else image
        maps: list[Any] = []
        with ExitStack() as hooks:
            if self._described:
                hook = self._described[0].register_forward_hook(lambda _, __, x: maps.append(x))
                hooks.enter_context(hook)
            outputs = self.predictor(stretched(image) if self._stretch else image)
        finished: dict[str, Tensor] = {}
        for name, task in self._tasks.items():
            if self._form.class_ids and task.class_names:
                # TensorRT casts only floats to bytes.
                ids = outputs[name].argmax(1).float().to(_id_type(task))
                finished |= {name: ids, f"{name}_confidence": confidence_of(outputs[name])}
            else:
                finished[name] = task.postprocess(outputs[name])
        if self._described and maps:
            flow = maps[self._described[1]]
            finished[FEATURES] = flow[0] if isinstance(flow, tuple) else flow
        return finished

    def describe_outputs(self) -> dict[str, dict[str, Any]]:
        """Describe each output for the file's metadata, in the order that `forward` returns."""
        outputs = {}
        for name, task in self._tasks.items():
            outputs[name] = {
                "kind": task.kind,
                "layout": "NCHW",
                "dtype": "float32",
                **task.describe(),
            }
            if self._form.class_ids and task.class_names:
                dtype = str(_id_type(task)).removeprefix("torch.")
                outputs[name] |= {"layout": "NHW", "dtype": dtype, "values": "class ids"}
                outputs[f"{name}_confidence"] = {"layout": "NHW", "dtype": "float32"}
                outputs[f"{name}_confidence"]["values"] = "the class's probability, 0..1"
        return outputs


class InHalf(nn.Module):
    """A wrapper that converts a network's weights to float16. The resizes stay in float32."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net: Any = net.half()

    def head_outputs(self, view: Tensor, frozen: None = None) -> dict[str, Tensor]:
        return {name: output.float() for name, output in self.net.head_outputs(view.half()).items()}


def need_onnx() -> None:
    """Raise an error if the optional ONNX packages are not installed."""
    require("onnx", "onnxscript", "onnxruntime", needed_by="ONNX")


def _id_type(task: Task) -> torch.dtype:
    return torch.uint8 if task.n_outputs <= 256 else torch.int32
