"""Crop a batch after the frozen trunk has seen its whole images, so that a step costs less."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from unite.data.sampling.samples import Batch, Sample, target_key, unpack
from unite.modules import UNITENet
from unite.tasks import Task

FrozenSource = Callable[[Tensor], Sequence[Tensor] | None]

_OFF_CENTRE = 0.4  # of a crop's side, by which a drawn pixel may lie off its middle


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
    all_odds = []
    for task in tasks:
        if (target := task.training_target(stack[task.name])) is not stack[task.name]:
            stack[target_key(task.name)] = target
        if (odds := task.crop_odds(target)) is not None:
            all_odds.append(odds)
    tiles_image = net.first_trunk().tiles_image
    samples, features = list[Sample](), list[list[Tensor]]()
    for index, image in enumerate(on_cpu["image"].split(1)):  # so few whole maps are held
        maps = (source(image) or net.frozen_features(image.to(device)))[: len(net.kept_stages)]
        middle = _middle([odds[index] for odds in all_odds], side)
        rows, columns = (
            _Span(image.shape[axis], maps[-1].shape[axis], side, tiles_image, place)
            for axis, place in zip((2, 3), middle, strict=True)
        )
        sample = {key: values[index] for key, values in stack.items() if values.ndim > 2}
        samples.append({key: _cut(values, rows, columns) for key, values in sample.items()})
        features.append([_cut(x[0], rows, columns).permute(1, 2, 0).clone() for x in maps])
    cropped = {key: torch.stack([sample[key] for sample in samples]) for key in samples[0]}
    stacked = [torch.stack(maps).permute(0, 3, 1, 2) for maps in zip(*features, strict=True)]
    return stack | cropped, stacked


def _middle(all_odds: Sequence[Tensor], side: int) -> list[float]:
    """Draw a crop's middle, as shares of the height and the width.

    Half of the crops hold a pixel that is drawn by the tasks' H×W odds, if they give any. The
    others' middle is uniform, and not their start, or the image's borders would hardly be seen.
    """
    draws = [float(torch.rand(())) for _ in range(2)]
    if not all_odds or torch.rand(()) < 0.5:
        return draws
    odds = torch.stack([values[::2, ::2] for values in all_odds]).sum(0).cpu()
    if not (running := odds.flatten().cumsum(0))[-1]:
        return draws
    pixel = divmod(int(torch.searchsorted(running, torch.rand(()) * running[-1])), odds.shape[1])
    return [
        (2 * place + _OFF_CENTRE * side * (2 * draw - 1)) / (2 * length)
        for place, length, draw in zip(pixel, odds.shape, draws, strict=True)
    ]


class _Span:
    """A run of the last map's cells along one axis, which it finds in any finer map."""

    def __init__(
        self, pixels: int, map_side: int, wanted: int, tiles_image: bool, middle: float
    ) -> None:
        # Unless the trunk tiles the image, a map holds the cells' corners, which are one more.
        self._extra = 0 if tiles_image else 1
        self._cells = max(map_side - self._extra, 1)
        self._count = min(max(round(wanted * self._cells / pixels), 2), self._cells)
        start = round(middle * self._cells - self._count / 2)
        self._start = min(max(start, 0), self._cells - self._count)

    def within(self, side: int) -> slice:
        """Return this run's place in a map, an image or a label whose side is `side`."""
        per_cell = (side - self._extra) / self._cells
        length = round(self._count * per_cell) + self._extra
        start = min(round(self._start * per_cell), side - length)
        return slice(start, start + length)


def _cut(values: Tensor, rows: _Span, columns: _Span) -> Tensor:
    return values[..., rows.within(values.shape[-2]), columns.within(values.shape[-1])]
