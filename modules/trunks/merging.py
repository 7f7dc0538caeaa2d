"""Merging a transformer's similar patches, so that its later blocks run on half as many tokens.

A wall needs few tokens, and a shelf needs many. The idea is that of Token Merging (Bolya et al.,
2023). Here the groups are soft, so that the outputs are continuous in the image: with hard groups,
another runtime's rounding could move a patch to another group, and change the prediction.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_SHARPNESS = 60  # the factor of the cosine similarities in the softmax
_FADING = 0.002  # the difference in similarity over which the last group empties
_EMPTY = 1e-4  # the size of a group with no patches
_SIZE_POWER = 0.5  # a group draws attention by this power of its size; 0 and 1 both score worse


def group_shares(x: Tensor) -> Tensor:
    """Return the share that each patch of a B×C×H×W map has in each group, as B×HW×groups.

    The patches are ranked from a coarse grid to the finest. Those that are least like any patch
    before them each found a group, and all others join the founders that they are most like.
    """
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        patches = x.detach().flatten(2).mT.to(torch.promote_types(x.dtype, torch.float32))
        directions = F.normalize(patches - patches.mean(1, keepdim=True), dim=2)
        similarity = directions @ directions.mT
        rank = _coarse_to_fine(x.shape[2], x.shape[3], x.device)
        redundancy = (similarity - 4 * (rank >= rank[:, None]).to(similarity)).amax(2)
        redundancy, founders = redundancy.topk(patches.shape[1] // 2 + 1, largest=False)
        # The last founder has no patches, so nothing jumps when another patch takes its place.
        fading = (1 - (redundancy[:, -1:] - redundancy) / _FADING).clamp(min=0)
        near = similarity.gather(2, founders[:, None].expand(-1, patches.shape[1], -1))
        return (_SHARPNESS * (near - fading[:, None]).clamp(min=0)).softmax(2).to(x.dtype)


def _coarse_to_fine(height: int, width: int, device: torch.device) -> Tensor:
    """Rank a grid's cells as a 4×4 Bayer matrix does, and those that tie from the top left."""
    rows, columns = torch.arange(height, device=device)[:, None], torch.arange(width, device=device)
    fine, coarse = (2 * ((rows // n + columns // n) % 2) + rows // n % 2 for n in (1, 2))
    return (((4 * fine + coarse) * height + rows) * width + columns).flatten()


def run_merged(
    blocks: Callable[[Tensor, Tensor], Tensor], tokens: Tensor, shares: Tensor
) -> Tensor:
    """Run `blocks` on the groups' means, and add each group's change to its patches.

    Args:
        blocks: Takes B×n×C tokens, and a B×n bias for the attention that each of them draws.
        tokens: B×N×C. The class and register tokens come first, and are not merged.
        shares: The result of `group_shares`.
    """
    n_prefix = tokens.shape[1] - shares.shape[1]
    sizes = shares.sum(1) + _EMPTY
    means = (shares / sizes[:, None]).mT @ tokens[:, n_prefix:]
    merged = torch.cat([tokens[:, :n_prefix], means], 1)
    change = blocks(merged, F.pad(_SIZE_POWER * sizes.log(), (n_prefix, 0))) - merged
    return tokens + torch.cat([change[:, :n_prefix], shares @ change[:, n_prefix:]], 1)


def biased_blocks(blocks: Any, x: Tensor, bias: Tensor) -> Tensor:
    """Run timm's `blocks` with a bias for each key, which early releases of timm do not take."""
    for block in blocks:
        parts = block.attn.qkv(block.norm1(x)).unflatten(2, (3, block.attn.num_heads, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, bias[:, None, None].to(query))
        x = x + block.ls1(block.attn.proj(mixed.transpose(1, 2).flatten(2)))
        x = x + block.ls2(block.mlp(block.norm2(x)))
    return x
