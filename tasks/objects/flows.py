"""Derive from objects' ids the flows that a network learns."""

import numpy as np
import torch
from torch import Tensor


def flow_targets(ids: Tensor) -> Tensor:
    """Return B×4×H×W targets for B×H×W ids, in which objects are above 0.

    The channels are 1 inside an object, the x and the y of the unit vector toward the object's
    middle, and the pixel's weight. All are 0 outside. The middle is the object's pixel that is
    nearest to its centroid, in which each pixel counts with the square of its distance to the edge.
    So a partly hidden object's middle lies in its thick part, and away from its neighbour. The
    weight is one over the square root of the area, so that small objects are not drowned.
    """
    targets = torch.zeros(4, ids.numel(), device=ids.device)
    height, width = ids.shape[1:]
    if len(places := (ids.flatten() > 0).nonzero()[:, 0]):
        objects = ids.flatten()[places].long()
        objects += (places // (height * width)) * (objects.max() + 1)
        points = torch.stack([places % width, places // width % height]).float()
        areas = objects.bincount()
        masses = _edge_distances(ids).flatten()[places].double().square()
        centroids = torch.stack([objects.bincount(masses * axis) for axis in points])
        centroids /= objects.bincount(masses)
        gaps = (points - centroids.float()[:, objects]).square().sum(0)
        # The key orders an object's pixels by their gap, and its remainder says which one it is.
        keys = (16 * gaps).long() * len(places) + torch.arange(len(places), device=ids.device)
        least = torch.zeros_like(areas).scatter_reduce(0, objects, keys, "amin", include_self=False)
        toward = points[:, least % len(places)][:, objects] - points
        targets[0, places] = 1
        targets[1:3, places] = toward / torch.hypot(*toward).clamp(min=1)
        targets[3, places] = areas.float().rsqrt()[objects]
    return targets.view(4, *ids.shape).transpose(0, 1)


def _edge_distances(ids: Tensor) -> Tensor:
    """Return how many steps, diagonal ones too, lead from each object's pixel out of the object."""
    from scipy import ndimage  # which takes long to import

    padded = np.pad(ids.cpu().numpy(), ((0, 0), (1, 1), (1, 1)))
    middles = padded[:, :, 1:-1]
    in_row = (middles == padded[:, :, 2:]) & (middles == padded[:, :, :-2])
    own = middles[:, 1:-1]
    inner = (own > 0) & (own == middles[:, 2:]) & (own == middles[:, :-2])
    inner &= in_row[:, 2:] & in_row[:, 1:-1] & in_row[:, :-2]
    distances = np.stack([ndimage.distance_transform_cdt(image) for image in inner])
    return torch.from_numpy(distances + 1).to(ids.device)
