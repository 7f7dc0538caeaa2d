"""DINOv2's vision transformers (Oquab et al., 2023) as four-stage trunks, from timm's blocks."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unite.modules.precision import Precision
from unite.modules.tracing import is_compiling
from unite.modules.trunks.base import Trunk
from unite.modules.trunks.frozen_blocks import FrozenBlocks
from unite.utils.errors import UserError
from unite.utils.extras import require

N_STAGES = 4

_PATCH, _GRID, _HEAD_WIDTH = 14, 37, 64
_norm: Any = partial(nn.LayerNorm, eps=1e-6)

# From the keys on the Hugging Face hub. A block's query, key and value become one matrix.
_OUTER_KEYS = {
    "embeddings.cls_token": "stages.0.embedding.token",
    "embeddings.register_tokens": "stages.0.embedding.registers",
    "embeddings.position_embeddings": "stages.0.embedding.positions",
    "embeddings.patch_embeddings.projection.": "stages.0.embedding.patches.",
    "layernorm.": f"stages.{N_STAGES - 1}.norm.",
}
_BLOCK_KEYS = {
    "attention.attention.query.": "attn.qkv.",
    "attention.output.dense.": "attn.proj.",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
}


class DINOv2(Trunk):
    """A stage is a quarter of the blocks. It hands the class token and any registers on."""

    is_transformer = True

    def __init__(self, width: int, depth: int, output_stride: int, registers: int = 0) -> None:
        require("timm", needed_by="A DINOv2 trunk")
        stages = [
            _Stage(width, depth // N_STAGES, registers, first=i == 0, last=i == N_STAGES - 1)
            for i in range(N_STAGES)
        ]
        super().__init__(stages, [width] * N_STAGES, _PATCH)
        self._blocks_a_stage = depth // N_STAGES

    def fit(self, x: Tensor) -> Tensor:
        return x  # its patches tile the image, which the embedding sees to

    def run_stage(self, index: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.stages[index](*inputs)

    def run_frozen_in(self, how: Precision, n_stages: int) -> None:
        stages: Any = self.stages
        for stage in stages[:n_stages]:
            stage.faster = how.frozen and FrozenBlocks(stage.blocks, how.frozen, how.dtype)

    def rename_pretrained(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Unknown tensors keep their keys and so are refused."""
        registers = "stages.0.embedding.registers" in self.state_dict()
        if "embeddings.register_tokens" in state and not registers:
            raise UserError(
                "MTL.WEIGHT_PER_TASK has registers. Choose the MTL.BACKBONE_TYPE that ends in Reg."
            )
        renamed = {}
        for key, tensor in state.items():
            if key == "embeddings.mask_token" or ".key." in key or ".value." in key:
                continue
            if ".query." in key:
                parts = (key.replace("query", part) for part in ("query", "key", "value"))
                tensor = torch.cat([state[part] for part in parts if part in state])
            names = _OUTER_KEYS
            if key.startswith("encoder.layer."):
                _, _, number, rest = key.split(".", 3)
                stage, block = divmod(int(number), self._blocks_a_stage)
                key, names = f"stages.{stage}.blocks.{block}.{rest}", _BLOCK_KEYS
            for theirs, ours in names.items():
                key = key.replace(theirs, ours)
            renamed[key] = tensor
        return renamed


class _Embedding(nn.Module):
    def __init__(self, width: int, registers: int) -> None:
        super().__init__()
        self.registers = nn.Parameter(torch.zeros(1, registers, width)) if registers else None
        self.patches = nn.Conv2d(3, width, _PATCH, _PATCH)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, 1 + _GRID**2, width))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """The image is stretched to whole patches, so that the map covers exactly all of it."""
        grid = [(side + _PATCH - 1) // _PATCH for side in image.shape[2:]]
        image = F.interpolate(image, [_PATCH * count for count in grid], mode="bilinear")
        positions = self.positions[:, 1:].mT.unflatten(2, (_GRID, _GRID))
        token = self.token + self.positions[:, :1]
        if smooth := self.registers is not None:  # as each of the two kinds was trained
            token = torch.cat([token, self.registers], dim=1)
        wide = positions.float() if smooth and positions.itemsize < 4 else positions  # for a CPU
        resized = F.interpolate(wide, grid, mode="bicubic", antialias=smooth)
        x = self.patches(image) + resized.to(positions.dtype)
        return x, token.expand(x.shape[0], -1, -1)


class _Stage(nn.Module):
    """From and to a B×C×H×W map and the B×N×C other tokens. The first takes the image."""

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
        n_others = token.shape[1]
        return tokens[:, n_others:].mT.unflatten(2, x.shape[2:]), tokens[:, :n_others]
