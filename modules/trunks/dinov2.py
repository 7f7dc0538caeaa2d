"""DINOv2's vision transformers (Oquab et al., 2023) as four-stage trunks, from timm's blocks."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unite.modules.precision import Precision
from unite.modules.resampling import resampled
from unite.modules.tracing import is_compiling
from unite.modules.trunks.base import TrunkWithEps
from unite.modules.trunks.frozen_blocks import FrozenBlocks
from unite.utils.errors import UserError
from unite.utils.extras import require

N_STAGES = 4

_PATCH, _GRID, _HEAD_WIDTH = 14, 37, 64
_norm: Any = partial(nn.LayerNorm, eps=1e-6)

# From the keys of the Hugging Face hub and of transformers to those of timm and of the authors.
_TO_TIMM = {
    "embeddings.cls_token": "cls_token",
    "embeddings.mask_token": "mask_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection.": "patch_embed.proj.",
    "embeddings.register_tokens": "reg_token",
    "register_tokens": "reg_token",
    "layernorm.": "norm.",
    "encoder.layer.": "blocks.",
    "attention.attention.query.": "attn.q.",
    "attention.attention.key.": "attn.k.",
    "attention.attention.value.": "attn.v.",
    "attention.output.dense.": "attn.proj.",
    **{f"attention.{part}_proj.": f"attn.{part}." for part in "qkv"},
    "attention.o_proj.": "attn.proj.",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
}
# From timm's keys outside the blocks to ours.
_FROM_TIMM = {
    "cls_token": "stages.0.embedding.token",
    "reg_token": "stages.0.embedding.registers",
    "pos_embed": "stages.0.embedding.positions",
    **{f"patch_embed.proj.{p}": f"stages.0.embedding.patches.{p}" for p in ("weight", "bias")},
    **{f"norm.{p}": f"stages.{N_STAGES - 1}.norm.{p}" for p in ("weight", "bias")},
}


class DINOv2(TrunkWithEps):
    """A DINOv2 trunk. Each stage has a quarter of the blocks, and passes on the extra tokens."""

    is_transformer = tiles_image = True

    def __init__(self, width: int, depth: int, output_stride: int, registers: int = 0) -> None:
        require("timm", needed_by="A DINOv2 trunk")
        stages = [
            _Stage(width, depth // N_STAGES, registers, first=i == 0, last=i == N_STAGES - 1)
            for i in range(N_STAGES)
        ]
        super().__init__(stages, [width] * N_STAGES, _PATCH)
        self._blocks_a_stage = depth // N_STAGES

    def fit(self, x: Tensor) -> Tensor:
        return x  # the embedding resizes the image to whole patches

    def run_frozen_in(self, precision: Precision, n_stages: int) -> torch.dtype | None:
        stages: Any = self.stages
        products = precision.frozen
        for stage in stages[:n_stages]:
            stage.faster = products and FrozenBlocks(stage.blocks, products, precision.dtype)
        return products if n_stages else None

    def rename_pretrained(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Rename the hub's, transformers', timm's or the authors' keys. Unknown keys stay."""
        state = _with_timm_keys(state)
        if "reg_token" in state and _FROM_TIMM["reg_token"] not in self.state_dict():
            raise UserError(
                "MTL.WEIGHT_PER_TASK has registers. Choose the MTL.BACKBONE_TYPE that ends in Reg."
            )
        renamed = {}
        for key, tensor in state.items():
            if key == "pos_embed" and tensor.shape[1] == _GRID**2:
                tensor = F.pad(tensor, (0, 0, 1, 0))  # timm has added this row to the class token
            if key.startswith("blocks."):
                _, number, rest = key.split(".", 2)
                stage, block = divmod(int(number), self._blocks_a_stage)
                key = f"stages.{stage}.blocks.{block}.{rest}"
            renamed[_FROM_TIMM.get(key, key)] = tensor
        return renamed


def _with_timm_keys(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the tensors as timm does, and join each block's query, key and value matrices."""
    renamed = {}
    for key, tensor in state.items():
        for old, new in _TO_TIMM.items():
            key = key.replace(old, new)
        renamed[key] = tensor
    renamed.pop("mask_token", None)
    for query in [key for key in renamed if ".attn.q." in key]:
        keys = [query.replace(".q.", f".{part}.") for part in "qkv"]
        parts = [renamed.pop(key) for key in keys if key in renamed]
        renamed[query.replace(".q.", ".qkv.")] = torch.cat(parts)
    return renamed


class _Embedding(nn.Module):
    def __init__(self, width: int, registers: int) -> None:
        super().__init__()
        self.registers = nn.Parameter(torch.zeros(1, registers, width)) if registers else None
        self.patches = nn.Conv2d(3, width, _PATCH, _PATCH)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, 1 + _GRID**2, width))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Embed the image, stretched to whole patches so that the map covers exactly all of it."""
        grid = [(side + _PATCH - 1) // _PATCH for side in image.shape[2:]]
        image = F.interpolate(image, [_PATCH * count for count in grid], mode="bilinear")
        positions = self.positions[:, 1:].mT.unflatten(2, (_GRID, _GRID))
        token = self.token + self.positions[:, :1]
        if smooth := self.registers is not None:  # as each of the two kinds was trained
            token = torch.cat([token, self.registers], dim=1)
        # A CPU cannot antialias in half precision.
        wide = positions.float() if smooth and positions.itemsize < 4 else positions
        resized = resampled(wide, grid, "bicubic", antialias=smooth)
        x = self.patches(image) + resized.to(positions.dtype)
        return x, token.expand(x.shape[0], -1, -1)


class _Stage(nn.Module):
    """Transforms a B×C×H×W map and B×N×C class and register tokens. The first takes the image."""

    def __init__(self, width: int, n_blocks: int, registers: int, first: bool, last: bool) -> None:
        from timm.models.vision_transformer import Block

        super().__init__()
        self.embedding = _Embedding(width, registers) if first else None
        self.blocks = nn.Sequential()
        for _ in range(n_blocks):
            heads = width // _HEAD_WIDTH
            self.blocks.append(Block(width, heads, qkv_bias=True, init_values=1, norm_layer=_norm))
        self.norm = _norm(width) if last else nn.Identity()
        self.faster: FrozenBlocks | None = None

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        x, token = inputs if self.embedding is None else self.embedding(*inputs)
        tokens = torch.cat([token, x.flatten(2).mT], dim=1)
        fits = tokens.is_cpu and not is_compiling() and not tokens.requires_grad
        tokens = self.norm(self.faster(tokens) if self.faster and fits else self.blocks(tokens))
        n_prefix = token.shape[1]
        return tokens[:, n_prefix:].mT.unflatten(2, x.shape[2:]), tokens[:, :n_prefix]
