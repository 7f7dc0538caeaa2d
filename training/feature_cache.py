"""Keep the frozen stages' outputs on disk. docs/frozen.md describes the folder."""

import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import count
from pathlib import Path
from zlib import crc32

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from unite.modules import UNITENet
from unite.modules.weights import fingerprint
from unite.utils.atomic import replacing
from unite.utils.cache_folder import SUFFIX, SizeLimit, views_in
from unite.utils.errors import RunError, UserError

_FORMAT = 1
_PROBE_FILE = f"probe{SUFFIX}"
_HEADER_BYTES = 1024  # at most
_PROBE = (torch.arange(3 * 75 * 101) ** 2 // 97 % 256).to(torch.uint8).view(3, 75, 101)


class FeatureCache:
    """This is a cached `net.frozen_features`, for the weights that `net` has now.

    A view's file is named by the exact pixels that the network gets, so that no change to an image
    or to its preprocessing can go unnoticed. Files appear whole or not at all, and two writers of
    one file write the same, so that nothing needs a lock.
    """

    def __init__(
        self, net: UNITENet, root: Path, device: torch.device, limit: float = math.inf
    ) -> None:
        self._net, self._device = net, device
        self._room = SizeLimit(root, limit)
        # These count the seconds spent on misses, the pixels of misses, and all pixels asked for.
        self.seconds = self.computed = self.asked = 0.0
        self._root, self._key = root, _model_key(net)
        with net.in_float32():  # since int8 magnifies the rounding of another count of threads
            self._probe = self._compute(_PROBE)
        # For another machine's rounding. A GPU's convs round to TF32.
        self._tolerance = 2e-3 if device.type == "cpu" else 5e-2
        self.folder = self._claim_folder()

    def _claim_folder(self) -> Path:
        """Return the folder whose probe is this network's, and write that probe if it is new."""
        versions = count()  # other code can make other features of the same weights
        while True:
            folder = self._root / f"{self._key}-{next(versions)}"
            if not (stored := _read(path := folder / _PROBE_FILE)):
                _write(path, stored := self._probe)
            if _near(stored, self._probe, self._tolerance):
                return folder

    def _recover_from_clearing(self) -> None:
        """Put the probe back if it is gone: the limit and `unite cache` find a folder by it."""
        if not (self.folder / _PROBE_FILE).exists():
            self.folder = self._claim_folder()
            self._room.forget()

    def __call__(self, images: Tensor) -> list[Tensor]:
        views = [self._features(image) for image in images.cpu()]
        return [
            torch.cat(parts).to(self._device, non_blocking=True).float().movedim(-1, 1)
            for parts in zip(*views, strict=True)
        ]

    def bytes_for(self, image: Tensor) -> int:
        """Return the size of one 3×H×W view's file. This writes nothing."""
        return sum(part.nbytes for part in self._compute(image))

    def bytes_held(self) -> int:
        return sum(size for _, size, _ in views_in(self.folder))

    def _features(self, image: Tensor) -> Sequence[Tensor]:
        digest = sha256(f"{image.dtype} {list(image.shape)}".encode())
        digest.update(image.contiguous().numpy().data)
        name = digest.hexdigest()
        file = Path(name[:2], f"{name[2:32]}{SUFFIX}")
        self.asked += image[0].numel()
        if parts := _read(self.folder / file):
            return parts
        started, parts = time.monotonic(), self._compute(image)
        self._recover_from_clearing()
        if self._room.take(sum(part.nbytes for part in parts) + _HEADER_BYTES):
            _write(self.folder / file, parts)
            self._recover_from_clearing()
            self.seconds += time.monotonic() - started
            self.computed += image[0].numel()
        return parts

    @torch.no_grad()
    def _compute(self, image: Tensor) -> list[Tensor]:
        """Compute the features of one view alone, so that they do not depend on its batch.

        They are stored with their channels last.
        """
        features = self._net.frozen_features(image[None].to(self._device))
        return [_compact(part.movedim(1, -1)).contiguous().cpu() for part in features]


def _read(path: Path) -> list[Tensor]:
    """Return a file's tensors, or [] if it is absent or damaged, so that it is made again."""
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        parts = [
            file.get_tensor(name)
            for name in sorted(file.keys(), key=lambda name: (len(name), name))
        ]
        if file.metadata() == _checksum(parts):
            with suppress(OSError):
                os.utime(path)  # to record its last use
            return parts
    return []


def _checksum(parts: Sequence[Tensor]) -> dict[str, str]:
    return {"crc32": str([(list(part.shape), crc32(part.numpy().data)) for part in parts])}


def _write(path: Path, parts: Sequence[Tensor], may_retry: bool = True) -> None:
    try:
        with replacing(path) as partial:
            named = {str(place): part for place, part in enumerate(parts)}
            partial.write_bytes(save(named, _checksum(parts)))
    except (UserError, RunError) as error:
        if not may_retry:
            raise type(error)(f"CACHE.DIR: {error}") from None
        _write(path, parts, may_retry=False)  # `cache --clear` may just have removed the folder


def _model_key(net: UNITENet) -> str:
    """Return a key for the frozen weights, their layers, the input scaling and the precision."""
    trunk = net.first_trunk()
    stages = nn.Sequential(*trunk.stages[: net.frozen_stages])
    scaling = (trunk.mean.tolist(), trunk.std.tolist())
    precision = net.execution.precision
    autocast = None if precision.dtype == torch.float32 else precision.dtype
    facts = (_FORMAT, fingerprint(stages), stages, scaling, net.kept_stages, autocast)
    digest = sha256(f"{facts}{precision.frozen or ''}".encode())
    return f"{type(trunk).__name__.lower()}-{digest.hexdigest()[:16]}"


def _near(stored: Sequence[Tensor], computed: Sequence[Tensor], tolerance: float) -> bool:
    return [a.shape for a in stored] == [b.shape for b in computed] and not any(
        (a.float() - b.float()).norm() > tolerance * b.float().norm()
        for a, b in zip(stored, computed, strict=True)
    )


def _compact(x: Tensor) -> Tensor:
    half = x.half()
    return half if half.isfinite().all() else x.float()
