"""A transformer's blocks that do not train, on a CPU's fastest matrix products."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FrozenBlocks:
    """Replaces timm's `blocks` in the forward pass, with weights copied to the dtype `products`.

    What passes from block to block, and the norms, stay in float32.
    """

    def __init__(self, blocks: nn.Module, products: torch.dtype, attention: torch.dtype) -> None:
        self._blocks: Any = blocks
        self._products, self._attention = products, attention
        self._versions: list[int] = []
        self._layers: list[Sequence[_Packed | _Int8 | _UInt8]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy or pickle this without oneDNN's packed weights, which cannot be copied."""
        return FrozenBlocks, (self._blocks, self._products, self._attention)

    def __call__(self, tokens: Tensor) -> Tensor:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if (versions := [p._version for p in self._blocks.parameters()]) != self._versions:
                self._layers = list(map(self._converted, self._blocks))
                self._versions = versions  # last, since another thread may be calling too
            return torch.stack([self._run(x) for x in tokens.float()])

    def _converted(self, block: Any) -> list["_Packed | _Int8 | _UInt8"]:
        kinds: dict[torch.dtype, Any] = {torch.int8: _Int8, torch.uint8: _UInt8}
        kind, ones = kinds.get(self._products, _Packed), torch.ones(1)
        return [
            kind(layer.weight * scale[:, None], layer.bias * scale, self._products)
            for layer, scale in (
                (block.attn.qkv, ones),
                (block.attn.proj, block.ls1.gamma),
                (block.mlp.fc1, ones),
                (block.mlp.fc2, block.ls2.gamma),
            )
        ]

    def _run(self, x: Tensor) -> Tensor:
        """Run the blocks on one image's N×C tokens, which fit CPU caches better than a batch."""
        for block, (qkv, proj, fc1, fc2) in zip(self._blocks, self._layers, strict=True):
            parts = qkv(block.norm1(x)).to(self._attention)
            heads = parts.unflatten(1, (3, block.attn.num_heads, -1)).permute(1, 2, 0, 3)
            x = x + proj(_attend(*heads).transpose(0, 1).flatten(1))
            x += fc2(fc1(block.norm2(x), gelu=True))
        return x


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if query.dtype == torch.float32:
        return F.scaled_dot_product_attention(query[None], key[None], value[None])[0]
    # The fused kernel gains nothing from bfloat16.
    return ((query * query.shape[2] ** -0.5) @ key.mT).softmax(2) @ value


class _Packed:
    """A linear layer run by oneDNN, which unlike MKL uses an AMD CPU's widest instructions too."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), 512)
        self._bias = bias.to(dtype)

    def __call__(self, x: Tensor, gelu: bool = False) -> Tensor:
        after: Any = ("gelu", [], "none") if gelu else ("none", [], "")
        x = x.to(self._bias.dtype)
        return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, *after)


class _Int8:
    """An int8 linear layer. It scales weights by channel and inputs by token: no calibration."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        steps, scales = _in_steps(weight)
        self._weight, self._scales, self._bias = steps.T, scales.T, bias

    def __call__(self, x: Tensor, gelu: bool = False) -> Tensor:
        steps, scales = _in_steps(x.float())
        y = torch._int_mm(steps, self._weight).float().mul_(scales)
        torch.addcmul(self._bias, y, self._scales, out=y)
        return F.gelu(y) if gelu else y


class _UInt8:
    """A quantised linear layer like `_Int8`, for a CPU without VNNI.

    AVX2 adds pairs of products in 16 bits, so the weights get only 7 bits.
    """

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        steps, scales = _in_steps(weight, 63)
        packed = torch.ops.onednn.qlinear_prepack(steps, [512, weight.shape[1]])
        self._weight = packed, scales[:, 0], torch.zeros(len(weight), dtype=torch.long)
        self._bias = bias

    def __call__(self, x: Tensor, gelu: bool = False) -> Tensor:
        steps, scales = _in_steps(x.float())
        shifted = steps.view(torch.uint8).bitwise_xor_(128)
        plain: Any = None, 1.0, 0, torch.float32, "none", [], ""
        y = torch.ops.onednn.qlinear_pointwise(shifted, 1.0, 128, *self._weight, *plain)
        torch.addcmul(self._bias, y, scales, out=y)
        return F.gelu(y) if gelu else y


def _in_steps(x: Tensor, limit: int = 127) -> tuple[Tensor, Tensor]:
    """Quantise each row to whole numbers within ±`limit`, and return them with their scales."""
    scales = torch.maximum(x.amax(1, True), -x.amin(1, True)).clamp_(min=1e-12) / limit
    return (x / scales).round_().to(torch.int8), scales
