"""What TensorRT 10.1 reads, from docs/operators.md of onnx/onnx-tensorrt at that release."""

import onnx
from onnx import TensorProto, numpy_helper

LAST_OPSET = 20
OPERATORS = set(
    """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization
    Cast CastLike Ceil Celu Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh
    CumSum DeformConv DepthToSpace DequantizeLinear Div Dropout Einsum Elu Equal Erf Exp Expand
    EyeLike Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool
    GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization GRU
    HardSigmoid HardSwish Hardmax Identity If ImageScaler InstanceNormalization IsInf IsNaN
    LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax Loop LRN LSTM LpNormalization
    LpPool MatMul Max MaxPool Mean MeanVarianceNormalization Min Mish Mod Mul Neg
    NonMaxSuppression NonZero Not OneHot Or Pad ParametricSoftplus Pow PRelu QuantizeLinear
    RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1
    ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare Relu Reshape Resize ReverseSequence RNN RoiAlign Round ScaledTanh Scan
    Scatter ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice Softmax
    Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK
    Transpose Trilu Unsqueeze Upsample Where Xor
    """.split()  # noqa: SIM905
)
RESIZE = {
    "mode": {b"nearest", b"linear"},
    "antialias": {0},
    "keep_aspect_ratio_policy": {b"stretch"},
    "coordinate_transformation_mode": {
        *(b"half_pixel", b"pytorch_half_pixel", b"asymmetric", b"align_corners")
    },
}
# The place of the input that must be stored in the file.
AXES = {"Slice": 3, "Pad": 3, "Squeeze": 1, "Unsqueeze": 1, "CumSum": 1}
AXES |= {name: 1 for name in OPERATORS if name.startswith("Reduce")}


def objections(path):
    """Whatever in the file that list rules out."""
    model = onnx.load(path)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    stored |= {node.output[0]: None for node in model.graph.node if node.op_type == "Constant"}
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    types = {value.name: value.type.tensor_type.elem_type for value in inferred}
    outputs = {output.name for output in model.graph.output}
    found = [
        f"opset {s.version}" for s in model.opset_import if not s.domain and s.version > LAST_OPSET
    ]
    for node in model.graph.node:
        kind, inputs = node.op_type, [*node.input, "", "", "", ""]
        stated = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        if kind not in OPERATORS or node.domain:
            found.append(kind)
        if kind == "Resize":
            found += [f"Resize {k}" for k, v in stated.items() if v not in RESIZE.get(k, [v])]
        if kind.endswith("Pool") and set(stated.get("dilations", [1])) != {1}:
            found.append(f"{kind} dilations")
        if kind in AXES and inputs[AXES[kind]] not in {"", *stored}:
            found.append(f"{kind} axes")
        if kind.endswith("uantizeLinear") and (
            stored[inputs[2]].any() or stored[inputs[2]].dtype != "b"
        ):
            found.append(f"{kind} zero point")
        if stated.get("to") == TensorProto.UINT8 and node.output[0] not in outputs:
            found.append("uint8 inside the graph")
        if stated.get("to") == TensorProto.UINT8 and types[inputs[0]] != TensorProto.FLOAT:
            found.append("uint8 from no float")
    return sorted(set(found))
