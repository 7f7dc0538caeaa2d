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


def wedges(inside, middle, radius, n):
    """Return the output for one object whose flows end at n points around its middle."""
    rows, columns = np.indices(inside.shape)
    ends = complex(*middle) + radius * np.exp(2j * np.pi * np.arange(n) / n)
    toward = ends[:, None, None] - (columns + 1j * rows)
    flow = np.take_along_axis(toward, abs(toward).argmin(0)[None], 0)[0]
    flow /= abs(flow).clip(min=1)
    return torch.from_numpy(np.stack([20 * inside - 10, flow.real, flow.imag])).float()[None]
