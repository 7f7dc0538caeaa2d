"""Objects of an exact shape, and the field that a perfect network gives for them."""

import numpy as np
import torch

from unite.tasks.objects import decoding
from unite.tasks.objects.flows import flow_targets


def discs(size, diameter):
    rows, columns = np.indices(size)
    inside = np.hypot(*((axis % diameter) - (diameter - 1) / 2 for axis in (rows, columns)))
    ids = 1 + rows // diameter * (size[1] // diameter) + columns // diameter
    return np.where(inside <= diameter / 2 + 0.5, ids, 0).astype(np.int32)  # which touch


def field_for(ids):
    output = flow_targets(torch.from_numpy(ids)[None])[:, :3].clone()
    output[:, 0] = 8 * output[:, 0] - 4
    return decoding.field_of(output)[0].numpy()
