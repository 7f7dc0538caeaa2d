"""Placing quantise and dequantise pairs, so that every runtime computes them alike.

The ranges are fixed, symmetric and one for each tensor, since TensorRT takes no others. A few of a
transformer's channels are far larger than the rest, so each channel is first scaled down, and its
weights up, as in SmoothQuant (Xiao et al., 2023).
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

_ACTIVATION_STEPS = 127
_WEIGHT_STEPS = 63  # a CPU without VNNI holds the sum of two products in 16 bits
_TO_THE_WEIGHTS = 0.5  # the share of the channels' imbalance that moves to the weights


def insert_pairs(model: Any, layers: Sequence[Any], feeds: Iterable[Mapping[str, Any]]) -> None:
    """Quantise the MatMul nodes `layers` of an ONNX model in place. `feeds` give the ranges."""
    from onnx import helper, numpy_helper

    graph, reaches = model.graph, _reaches(model, [layer.input[0] for layer in layers], feeds)
    stored = {tensor.name: tensor for tensor in graph.initializer}
    products, nodes = {layer.output[0] for layer in layers}, []

    def constant(name: str, values: np.ndarray) -> str:
        graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def add(operator: str, inputs: Sequence[str], output: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))
        return output

    for node in list(graph.node):
        name = node.name
        if node.output[0] in products:
            weight, reach = numpy_helper.to_array(stored[node.input[1]]), reaches[node.input[0]]
            factors, step = _smoothing(reach, np.abs(weight).max(1))
            weight = weight / factors[:, None]
            steps = np.maximum(np.abs(weight).max(0), 1e-12) / _WEIGHT_STEPS
            of_input = [
                constant(f"{name}.step", step),
                constant(f"{name}.zero", np.zeros((), np.int8)),
            ]
            of_weight = [
                constant(f"{name}.weight", (weight / steps).round().astype(np.int8)),
                constant(f"{name}.weight_steps", steps),
                constant(f"{name}.weight_zeros", np.zeros(len(steps), np.int8)),
            ]
            x = add("Mul", [node.input[0], constant(f"{name}.factors", factors)], f"{name}.smooth")
            x = add("QuantizeLinear", [x, *of_input], f"{name}.quantised")
            node.input[0] = add("DequantizeLinear", [x, *of_input], f"{name}.input")
            node.input[1] = add("DequantizeLinear", of_weight, f"{name}.weights", axis=1)
        elif node.op_type == "Add" and node.input[0] in products and node.input[1] in stored:
            # With a flat bias, ONNX Runtime would fuse the two into a Gemm, and run that in floats.
            bias = numpy_helper.to_array(stored[node.input[1]])
            node.input[1] = constant(f"{name}.bias", bias.reshape(1, 1, -1))
        nodes.append(node)
    used = {name for node in nodes for name in node.input}
    kept = [tensor for tensor in graph.initializer if tensor.name in used]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, kept))


def part_pairs_from_concats(model: Any) -> None:
    """Put a Max that changes no value between each Concat and the pair after it.

    OpenVINO 2026.5 moves such a pair before the Concat, and then rounds the dequantised values to
    whole numbers. It sees through a Relu, a Clip or a Mul, but not through a Max.
    """
    from onnx import helper, numpy_helper

    graph, joined, nodes = model.graph, set[str](), []
    makers = {name: node for node in graph.node for name in node.output}
    for node in graph.node:
        maker = makers.get(node.input[0]) if node.op_type == "QuantizeLinear" else None
        while maker and maker.op_type in ("Relu", "Clip", "Mul"):
            maker = makers.get(maker.input[0])
        if maker and maker.op_type == "Concat":
            joined.add(maker.output[0])
    lowest = np.array(np.finfo(np.float32).min)
    for node in graph.node:
        nodes.append(node)
        if (name := node.output[0]) in joined:
            node.output[0], floor = f"{name}.joined", f"{name}.floor"
            graph.initializer.append(numpy_helper.from_array(lowest, floor))
            nodes.append(helper.make_node("Max", [node.output[0], floor], [name], f"{name}.max"))
    graph.CopyFrom(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    )


def _smoothing(reach: np.ndarray, weight_reach: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a factor for each of an input's channels, and the step of the input after them."""
    reach, weight_reach = (np.maximum(x, 1e-3 * x.max() + 1e-12) for x in (reach, weight_reach))
    factors = weight_reach ** (1 - _TO_THE_WEIGHTS) / reach**_TO_THE_WEIGHTS
    return factors, np.array((reach * factors).max() / _ACTIVATION_STEPS, np.float32)


def _reaches(
    model: Any, names: Sequence[str], feeds: Iterable[Mapping[str, Any]]
) -> dict[str, np.ndarray]:
    """Return the largest magnitude that each channel of the named tensors has on the `feeds`."""
    import onnxruntime
    from onnx import TensorProto, helper

    watched, names = copy.deepcopy(model), list(dict.fromkeys(names))
    watched.graph.output.extend(
        helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in names
    )
    session = onnxruntime.InferenceSession(
        watched.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    reaches: dict[str, Any] = dict.fromkeys(names, 0)
    for feed in feeds:
        for name, values in zip(names, session.run(names, feed), strict=True):
            reaches[name] = np.maximum(
                reaches[name], np.abs(values).reshape(-1, values.shape[-1]).max(0)
            )
    return reaches
