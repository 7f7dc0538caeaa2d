"""Run an ONNX file in OpenVINO, as `onnx_runner` does in ONNX Runtime."""

import sys
from pathlib import Path
from typing import Any

import torch

from unite.inference.export.exported import Runner


def openvino_runner(path: Path, exact: bool = True) -> Runner:
    """Unless it is `exact`, OpenVINO may compute in bfloat16 on a CPU that has it."""
    modules: Any = sys.modules
    modules["openvino_telemetry"] = None  # or importing OpenVINO would report to its makers
    import openvino

    options: dict[str, Any] = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    options |= {"ENABLE_HYPER_THREADING": True, "ENABLE_CPU_PINNING": False}
    options |= {"INFERENCE_PRECISION_HINT": "f32"} if exact else {}
    model = openvino.Core().compile_model(str(path), "CPU", options)

    def run(image: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = model(image.numpy(), share_outputs=not exact)
        return {port.any_name: torch.from_numpy(outputs[port]) for port in model.outputs}

    return run
