"""Crop a batch after the frozen trunk has seen its whole images, so that a step costs less."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from unite.data.sampling.samples import Batch, Sample, target_key, unpack
from unite.modules import UNITENet
from unite.tasks import Task

FrozenSource = Callable[[Tensor], Sequence[Tensor] | None]


def cropped_batch(
    net: UNITENet,
    batch: Batch,
    device: torch.device,
    side: int,
    source: FrozenSource,
    tasks: Iterable[Task] = (),
) -> tuple[Sample, Sequence[Tensor] | None]:
    """Return a training batch and its frozen features, both cropped if `side` is not 0.

    Args:
        net: The network. With a `side`, all stages of its trunk are frozen.
        batch: The images and their labels, as the loader gives them.
        device: Where the network is.
        side: About how many pixels long each side of a crop is. Crops hold whole cells.
        source: Returns the cached features of some images, or None if there is no cache.
        tasks: Their targets are derived from the whole labels, and then cropped.
    """
    (on_cpu,), (stack,) = unpack(batch, torch.device("cpu")), unpack(batch, device)
    if not side:
        return stack, source(on_cpu["image"])
    for task in tasks:
        if (target := task.training_target(stack[task.name])) is not stack[task.name]:
            stack[target_key(task.name)] = target
    tiles_image = net.first_trunk().tiles_image
    samples, features = list[Sample](), list[list[Tensor]]()
    for index, image in enumerate(on_cpu["image"].split(1)):  # so few whole maps are held
        maps = (source(image) or net.frozen_features(image.to(device)))[: len(net.kept_stages)]
        rows, columns = (
            _Span(image.shape[axis], maps[-1].shape[axis], side, tiles_image) for axis in (2, 3)
        )
        sample = {key: values[index] for key, values in stack.items() if values.ndim > 2}
        samples.append({key: _cut(values, rows, columns) for key, values in sample.items()})
        features.append([_cut(x[0], rows, columns).permute(1, 2, 0).clone() for x in maps])
    cropped = {key: torch.stack([sample[key] for sample in samples]) for key in samples[0]}
    stacked = [torch.stack(maps).permute(0, 3, 1, 2) for maps in zip(*features, strict=True)]
    return stack | cropped, stacked


class _Span:
    """A random run of the last map's cells along one axis, which it finds in any finer map."""

    def __init__(self, pixels: int, map_side: int, wanted: int, tiles_image: bool) -> None:
        # Unless the trunk tiles the image, a map holds the cells' corners, which are one more.
        self._extra = 0 if tiles_image else 1
        self._cells = max(map_side - self._extra, 1)
        self._count = min(max(round(wanted * self._cells / pixels), 2), self._cells)
        # The middle is uniform, and not the start, or the image's borders would hardly be seen.
        start = round(float(torch.rand(())) * self._cells - self._count / 2)
        self._start = min(max(start, 0), self._cells - self._count)

    def within(self, side: int) -> slice:
        """Return this run's place in a map, an image or a label whose side is `side`."""
        per_cell = (side - self._extra) / self._cells
        length = round(self._count * per_cell) + self._extra
        start = min(round(self._start * per_cell), side - length)
        return slice(start, start + length)


def _cut(values: Tensor, rows: _Span, columns: _Span) -> Tensor:
    return values[..., rows.within(values.shape[-2]), columns.within(values.shape[-1])]
