"""Derive from objects' ids the flows that a network learns."""

import torch
from torch import Tensor


def flow_targets(ids: Tensor) -> Tensor:
    """Return B×4×H×W targets for B×H×W ids, in which objects are above 0.

    The channels are 1 inside an object, the x and the y of the unit vector toward the object's
    middle, and the pixel's weight. All are 0 outside. The middle is the object's pixel that is
    nearest to its centroid. The weight is one over the square root of the object's area, so that
    small objects are not drowned by large ones.
    """
    targets = torch.zeros(4, ids.numel(), device=ids.device)
    height, width = ids.shape[1:]
    if len(places := (ids.flatten() > 0).nonzero()[:, 0]):
        objects = ids.flatten()[places].long()
        objects += (places // (height * width)) * (objects.max() + 1)
        points = torch.stack([places % width, places // width % height]).float()
        areas = objects.bincount()
        centroids = torch.stack([objects.bincount(axis.double()) for axis in points]) / areas
        gaps = (points - centroids.float()[:, objects]).square().sum(0)
        # The key orders an object's pixels by their gap, and its remainder says which one it is.
        keys = (16 * gaps).long() * len(places) + torch.arange(len(places), device=ids.device)
        least = torch.zeros_like(areas).scatter_reduce(0, objects, keys, "amin", include_self=False)
        toward = points[:, least % len(places)][:, objects] - points
        targets[0, places] = 1
        targets[1:3, places] = toward / torch.hypot(*toward).clamp(min=1)
        targets[3, places] = areas.float().rsqrt()[objects]
    return targets.view(4, *ids.shape).transpose(0, 1)
