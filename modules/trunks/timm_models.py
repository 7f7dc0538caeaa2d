"""Any timm model as a trunk, by cutting it into stages.

timm runs a model as a whole, so the cut is a guess from its structure. Each trunk proves the guess
when it is made: run stage by stage, it must give the features that the whole model gives.
"""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unite.modules.trunks.alignment import Grid, align
from unite.modules.trunks.base import Trunk
from unite.utils.errors import UserError
from unite.utils.extras import require

PREFIX = "timm:"

_VIT_STAGES = 4
# What lets a model take images of any size. Each family knows at most one of these.
_ANY_SIZE = ({"dynamic_img_size": True}, {"strict_img_size": False})


class Description(NamedTuple):
    """The facts about a timm model that the settings need before it is built."""

    n_stages: int
    is_transformer: bool
    tiles_image: bool
    has_one_scale: bool  # as a plain ViT has
    repository: str  # of its pretrained weights on the Hugging Face hub, if it has any
    url: str  # of its pretrained weights, which some models have in place of a repository


@cache
def describe(name: str) -> Description:
    """Describe the timm model `name`, without making its weights."""
    with torch.device("meta"), _refusing(name):
        model = _create(name, output_stride=32)
        is_vit = _is_vit(model)
        n_stages = _VIT_STAGES if is_vit else len(_cut_pyramid(model)[0])
    sources = (model.pretrained_cfg.get(key) or "" for key in ("hf_hub_id", "url"))
    return Description(n_stages, _is_transformer(model), _tiles_image(model), is_vit, *sources)


class TimmTrunk(Trunk):
    """A timm model without its classifier, with the input scaling that its weights expect.

    A model with centred kernels is dilated to `output_stride` if timm can do that. Any other keeps
    its own stride. If `aligned`, layers that would shift the image are moved onto the others' grid.
    """

    def __init__(self, name: str, output_stride: int, aligned: bool = True) -> None:
        with _refusing(name):
            model = _create(name, output_stride, aligned).eval()
            for module in model.modules():  # calling qkv costs less than merging a low-rank update
                if hasattr(module, "qkv_bias_separate"):
                    module.qkv_bias_separate = True
            published_names = {id(t): key for key, t in model.state_dict(keep_vars=True).items()}
            scaling, is_transformer = model.pretrained_cfg, _is_transformer(model)
            grid = Grid(_tiles_image(model), 0)
            stride = model.feature_info[-1]["reduction"]
            image = torch.linspace(-2, 2, 3 * 6 * stride**2).view(1, 3, 2 * stride, 3 * stride)
            stages, expected = (_vit_stages if _is_vit(model) else _pyramid_stages)(model, image)
            super().__init__(stages, [], stride)
            self.channels = self._prove(image, expected)
            self.tiles_image, self._translation = align(stages, image) if aligned else grid
            if aligned and not self.tiles_image:  # it will get other sizes than the proof gave it
                self._maps(self.fit(image), (3, 4))
        self.is_transformer = is_transformer
        self.mean, self.std = (255 * torch.tensor(scaling[key]) for key in ("mean", "std"))
        self._published_names = {
            published_names[id(tensor)]: key
            for key, tensor in self.state_dict(keep_vars=True).items()
            if id(tensor) in published_names
        }
        self.train()

    @torch.no_grad()
    def _maps(self, image: Tensor, last_size: tuple[int, int]) -> list[Tensor]:
        """Return each stage's map, after checking the size of the last one."""
        maps = self.stage_maps(image)
        if maps[-1].shape[2:] != last_size:
            raise ValueError("its last map does not have the expected size")
        return maps

    def _prove(self, image: Tensor, expected: Tensor) -> tuple[int, ...]:
        """Check that the stages give `expected`, and return their channel counts."""
        *_, last = maps = self._maps(image, (2, 3))
        if last.shape != expected.shape or not (
            image.is_meta or torch.allclose(last, expected, rtol=1e-3, atol=1e-5)
        ):
            raise ValueError("its layers do not run one after another")
        return tuple(x.shape[1] for x in maps)

    def fit(self, x: Tensor) -> Tensor:
        """Resize the image, and move it by the pixel that the stem would shift it by, if any."""
        x = super().fit(x)
        if self._translation > 0:
            return F.pad(x[..., :-1, :-1], (1, 0, 1, 0), mode="replicate")
        return F.pad(x[..., 1:, 1:], (0, 1, 0, 1), mode="replicate") if self._translation else x

    def rename_pretrained(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Rename timm's keys to this trunk's, and leave out the classifier's."""
        names = self._published_names
        return {names[key]: tensor for key, tensor in state.items() if key in names}


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    """Check that timm has the model `name`, and turn failures in the block into a `UserError`."""
    require("timm", needed_by=f"The trunk {PREFIX}{name}")
    import timm

    if not timm.is_model(name) or ("." in name and name not in timm.list_pretrained()):
        near = get_close_matches(name, [*timm.list_models(), *timm.list_pretrained()])
        hint = f"Did you mean {' or '.join(near)}?" if near else "timm.list_models() lists them."
        raise UserError(f"MTL.BACKBONE_TYPE: timm {timm.__version__} has no model {name}. {hint}")
    try:
        yield
    except (MemoryError, UserError):
        raise
    except Exception as error:  # each family fails in its own way
        reason = str(error).partition("\n")[0][:120] or type(error).__name__
        raise UserError(
            f"MTL.BACKBONE_TYPE: {PREFIX}{name} cannot be run in stages on images of any size "
            f"({reason}). Choose another, such as a ResNet, ConvNeXt, EfficientNet, MobileNet, "
            "Swin or ViT, or write a trunk for it as a plug-in."
        ) from None


def _create(name: str, output_stride: int, aligned: bool = True) -> Any:
    import timm

    with torch.device("meta"):  # which is quick, and shows the model's class
        outline = timm.create_model(name)
    parameters = inspect.signature(type(outline).__init__).parameters
    options: Any = next((option for option in _ANY_SIZE if option.keys() <= parameters.keys()), {})
    # timm dilates a 2×2 kernel with padding on one side, which shifts the map by half a cell.
    has_patches = any(_cuts_patches(module) for module in outline.modules())
    if "output_stride" in parameters and not (_tiles_image(outline) or (aligned and has_patches)):
        with suppress(AssertionError):  # from a family that takes only its own stride
            return timm.create_model(name, output_stride=output_stride, **options)
    return timm.create_model(name, **options)


def _tiles_image(model: nn.Module) -> bool:
    first = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    return first.kernel_size == first.stride


def _cuts_patches(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv2d) and module.kernel_size == module.stride != (1, 1)


def _is_vit(model: Any) -> bool:
    return getattr(model, "dynamic_img_size", False) and hasattr(model, "blocks")


def _is_transformer(model: nn.Module) -> bool:
    return _is_vit(model) or any(hasattr(module, "qkv") for module in model.modules())


class _Layers(nn.Module):
    """Runs layers in turn on a B×C×H×W map, though they may take or give channels last."""

    def __init__(self, layers: Sequence[nn.Module], takes_last: bool, gives_last: bool) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self._takes_last, self._gives_last = takes_last, gives_last

    def forward(self, x: Tensor) -> Tensor:
        x = self.layers(x.permute(0, 2, 3, 1) if self._takes_last else x)
        return x.permute(0, 3, 1, 2) if self._gives_last else x


def _cut_pyramid(model: Any) -> tuple[list[list[nn.Module]], str]:
    """Group a model's layers into one stage for each scale, and name the last layer."""
    ends = [feature["module"] for feature in model.feature_info]
    stages: list[list[nn.Module]] = [[]]

    def walk(parent: nn.Module, prefix: str) -> None:
        for name, layer in parent.named_children():
            if len(stages) > len(ends):
                return
            if ends[len(stages) - 1].startswith(f"{prefix}{name}."):
                walk(layer, f"{prefix}{name}.")
                continue
            stages[-1].append(layer)
            if prefix + name == ends[len(stages) - 1]:
                stages.append([])

    walk(model, "")
    if not len(stages) > len(ends) >= 2:
        raise ValueError("it does not list its stages")
    return stages[:-1], ends[-1]


@torch.no_grad()
def _pyramid_stages(model: Any, image: Tensor) -> tuple[list[nn.Module], Tensor]:
    """Return the stages of a model with several scales, and its last map for `image`."""
    groups, last = _cut_pyramid(model)
    channels_last = str(getattr(model, "output_fmt", "")).endswith("NHWC")
    seen: list[Tensor] = []
    with model.get_submodule(last).register_forward_hook(
        lambda *call: seen.append(call[2].clone())
    ):
        model.forward_features(image)
    stages: list[nn.Module] = [
        _Layers(layers, channels_last and index > 0, channels_last)
        for index, layers in enumerate(groups)
    ]
    return stages, seen[0].permute(0, 3, 1, 2) if channels_last else seen[0]


class _VitStart(nn.Module):
    """A ViT that has been cut short. It maps the image to a map and the B×N×C other tokens."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        grid = self.model.patch_embed.dynamic_feat_size(image.shape[2:])
        return _as_map(self.model.forward_features(image), grid, self.model.num_prefix_tokens)


class _VitBlocks(nn.Module):
    """A later stage of a ViT, which takes and returns a map and the other tokens."""

    def __init__(self, blocks: Sequence[nn.Module], rope: Any, norm: nn.Module) -> None:
        super().__init__()
        self.blocks, self.rope, self.norm = nn.ModuleList(blocks), rope, norm

    def forward(self, x: Tensor, prefix: Tensor) -> tuple[Tensor, Tensor]:
        grid, tokens = (x.shape[2], x.shape[3]), torch.cat([prefix, x.flatten(2).mT], dim=1)
        positions = {} if self.rope is None else {"rope": self.rope.get_embed(shape=grid)}
        for block in self.blocks:
            tokens = block(tokens, **positions)
        return _as_map(self.norm(tokens), grid, prefix.shape[1])


def _as_map(tokens: Tensor, grid: Sequence[int], n_prefix: int) -> tuple[Tensor, Tensor]:
    return tokens[:, n_prefix:].mT.unflatten(2, grid), tokens[:, :n_prefix]


@torch.no_grad()
def _vit_stages(model: Any, image: Tensor) -> tuple[list[nn.Module], Tensor]:
    """Return a quarter of a ViT's blocks as each stage, and its last map for `image`."""
    expected, _ = _VitStart(model)(image)
    blocks, rope = list(model.blocks), getattr(model, "rope", None)
    cuts = [len(blocks) * stage // _VIT_STAGES for stage in range(_VIT_STAGES + 1)]
    stages: list[nn.Module] = [_VitStart(model)]
    for stage in range(1, _VIT_STAGES):
        norm = model.norm if stage == _VIT_STAGES - 1 else nn.Identity()
        stages.append(_VitBlocks(blocks[cuts[stage] : cuts[stage + 1]], copy.deepcopy(rope), norm))
    model.blocks = nn.Sequential(*blocks[: cuts[1]])
    model.norm = model.fc_norm = model.head = model.attn_pool = nn.Identity()
    return stages, expected
