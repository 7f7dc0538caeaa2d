"""The baseline for `benchmarks.subjects`: smp's U-Net on an ImageNet ResNet-18."""

import math
import time
from pathlib import Path

import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision import tv_tensors
from torchvision.transforms import v2

_VOID = 255
_PEAK_RATE, _WARM_UP = 1e-3, 0.1
_NORMALISE = v2.Normalize([123.7, 116.3, 103.5], [58.4, 57.1, 57.4])


def train_unet(data: Path, seconds: float, is_scene: bool) -> tuple[nn.Module, int]:
    """Train for `seconds` on the folder's training split. Return the model and its steps.

    A scene gets large crops, for their context. Other subjects get small ones, for more steps.
    """
    torch.manual_seed(0)
    side, batch_size = (256, 4) if is_scene else (128, 8)
    frames = [
        (_read(path), tv_tensors.Mask(v2.functional.pil_to_tensor(Image.open(mask))))
        for path in sorted((data / "train/images").iterdir())
        for mask in [data / f"train/seg/{path.stem}.png"]
    ]
    augment = v2.Compose(
        [
            v2.RandomCrop(side),
            v2.RandomHorizontalFlip(),
            v2.RandomVerticalFlip(0 if is_scene else 0.5),
            v2.RandomApply([v2.RandomRotation((90, 90))], 0 if is_scene else 0.5),
            v2.RandomApply([v2.ColorJitter(0.2, 0.2)]),
        ]
    )
    n_classes = len((data / "class_names.txt").read_text().splitlines())
    net = smp.Unet("resnet18", encoder_weights=None, classes=n_classes)
    weights = hf_hub_download("timm/resnet18.tv_in1k", "model.safetensors")
    net.encoder.load_state_dict(load_file(weights))
    net.to(memory_format=torch.channels_last)
    dice = smp.losses.DiceLoss("multiclass", ignore_index=_VOID)
    optimiser, steps, started = torch.optim.AdamW(net.parameters()), 0, time.monotonic()
    while (done := (time.monotonic() - started) / seconds) < 1:
        rate = min(done / _WARM_UP + 0.01, (1 + math.cos(math.pi * done)) / 2)
        optimiser.param_groups[0]["lr"] = _PEAK_RATE * rate
        chosen = torch.randint(len(frames), (batch_size,)).tolist()
        images, masks = map(torch.stack, zip(*(augment(*frames[i]) for i in chosen), strict=True))
        logits, labels = net(_NORMALISE(images.float())).contiguous(), masks[:, 0].long()
        optimiser.zero_grad()
        (F.cross_entropy(logits, labels, ignore_index=_VOID) + dice(logits, labels)).backward()
        optimiser.step()
        steps += 1
    return net.eval(), steps


@torch.no_grad()
def predict_with(net: nn.Module, images: Path, out: Path) -> None:
    """Write each whole image's mask, as `unite score` reads them."""
    (out / "seg").mkdir(parents=True, exist_ok=True)
    for path in images.iterdir():
        image = _NORMALISE(_read(path).float())[None]
        height, width = image.shape[2:]
        logits = net(F.pad(image, (0, -width % 32, 0, -height % 32), mode="reflect"))
        mask = logits[0, :, :height, :width].max(0).indices.byte().numpy()
        Image.fromarray(mask).save(out / f"seg/{path.stem}.png")


def _read(path: Path) -> Tensor:
    return tv_tensors.Image(Image.open(path).convert("RGB"))
