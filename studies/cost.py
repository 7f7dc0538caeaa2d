"""Counting the floating-point operations of a run's network, without computing any of them."""

import math
from functools import partial

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from yacs.config import CfgNode

from unite.building import build
from unite.modules.atrous import AtrousConv
from unite.modules.trunks.low_rank import merge_low_rank
from unite.utils.logs import log

_USUAL_SIDE = 512


def input_size(cfg: CfgNode) -> list[int]:
    """Return the height and width that FLOPs are counted for: those of the training crop."""
    uncropped = cfg.INPUT_SHORT_SIDE or _USUAL_SIDE
    return [side if side > 0 else uncropped for side in cfg.TRAIN.OUTPUT_SIZE]


def count_flops(cfg: CfgNode) -> float:
    """Return the FLOPs of the convs and matrix products for one image, or NaN if that fails.

    A multiply-add counts as two. Frozen stages count, and low-rank updates are merged.
    """
    with torch.device("meta"):
        net = build.network(cfg).eval()
        merge_low_rank(net)
        image = torch.zeros(1, 3 + len(cfg.INPUT_BANDS), *input_size(cfg))
    for module in net.modules():
        if isinstance(module, AtrousConv):  # papers also count the work on the padding
            module.forward = partial(nn.Conv2d.forward, module)  # type: ignore[method-assign]
    try:
        with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
            net.to("meta").head_outputs(image)
    except Exception as error:  # a plug-in's layer may need values, which meta tensors lack
        log.warning("A network's FLOPs cannot be counted on torch's meta device: %s", error)
        return math.nan
    return counter.get_total_flops()
