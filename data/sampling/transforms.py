"""The random changes to an image's pixels that TRAIN.AUGMENT names. They leave its labels alone."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import functional

from unite.utils.errors import UserError
from unite.utils.parts import TRANSFORM, Option, register


class Transform(ABC):
    """A random change to a training image, which moves no pixel, so that its labels stay true.

    It draws from torch's default generator, which is seeded for each view, so that runs repeat and
    the feature cache finds a view again. Its `options` become attributes in lower case.
    """

    role = TRANSFORM
    options: ClassVar[tuple[Option, ...]] = ()

    def __init__(self, **options: Any) -> None:
        vars(self).update(options)

    @abstractmethod
    def __call__(self, image: Tensor) -> Tensor:
        """Return a changed copy of `image`, which is 3×H×W RGB bytes."""


@register("brightness")
class Brightness(Transform):
    """Multiplies the image by a factor from 0.35 to 1.5, uniform on a log scale."""

    def __call__(self, image: Tensor) -> Tensor:
        return functional.adjust_brightness(image, 0.35 * (1.5 / 0.35) ** _uniform(0, 1))


@register("contrast")
class Contrast(Transform):
    """Multiplies each pixel's distance from the mean grey by a factor from 0.6 to 1.4."""

    def __call__(self, image: Tensor) -> Tensor:
        return functional.adjust_contrast(image, _uniform(0.6, 1.4))


@register("blur")
class Blur(Transform):
    """Applies a Gaussian blur whose standard deviation is from 0.3 to 2 pixels."""

    def __call__(self, image: Tensor) -> Tensor:
        sigma, reach = _uniform(0.3, 2), min(5, min(image.shape[1:]) - 1)
        return functional.gaussian_blur(image, 2 * reach + 1, sigma)


@register("noise")
class Noise(Transform):
    """Adds Gaussian noise whose standard deviation is from 2 to 14 levels."""

    def __call__(self, image: Tensor) -> Tensor:
        return (image + _uniform(2, 14) * torch.randn(image.shape)).round().clamp(0, 255).byte()


def transformed(
    planes: np.ndarray, transforms: Sequence[Transform], rng: np.random.Generator
) -> np.ndarray:
    """Apply each transform in turn to a 3×H×W image, with a probability of one half."""
    image = torch.from_numpy(planes)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(2**63)))
        for transform in transforms:
            if rng.random() < 0.5:
                image = checked_result(transform, image)
    return image.numpy()


def checked_result(transform: Transform, image: Tensor) -> Tensor:
    """Apply `transform`, and refuse a result that is not an image of the same size."""
    result = transform(image)
    if not (
        isinstance(result, Tensor) and (result.shape, result.dtype) == (image.shape, torch.uint8)
    ):
        raise UserError(
            f"The transform {type(transform).__name__} must return a tensor of 3×H×W bytes, of the "
            "size that it got. Correct it, or take it out of TRAIN.AUGMENT."
        )
    return result


def _uniform(low: float, high: float) -> float:
    return low + (high - low) * float(torch.rand(()))
