"""Networks, from settings."""

import torch

from unite.building import build
from unite.building.resolve import resolve
from unite.settings.layers import Layer


def network(backbone, **settings):
    return build.network(resolve([Layer({"MTL.BACKBONE_TYPE": backbone, **settings}, "test")]))


@torch.no_grad()
def as_if_trained(net):
    """Norms with statistics, scales and shifts of their own, so that none can be skipped unseen."""
    for module in net.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.uniform_(0.5, 1)
            module.bias.normal_(0, 0.1)
            module.momentum = 1.0
    net.train()(255 * torch.rand(4, 3, 65, 65, dtype=next(net.parameters()).dtype))
    return net.eval()


def last_map(trunk, x):
    flow = (x,)
    for index in range(len(trunk.stages)):
        flow = trunk.run_stage(index, *flow)
    return flow[0]
