"""No timm family shifts the image: the middle of its last map looks at the image's middle."""

import pytest
import timm
import torch
from torch import nn

from tests.support.models import last_map, network
from unite.modules import weights
from unite.modules.trunks.timm_models import TimmTrunk


def with_mirrored_kernels(trunk):
    """Only the layers' geometry can then favour a side. No residual branch stays at zero."""
    for layer in trunk.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = (layer.weight + layer.weight.flip(2, 3)).detach() / 2
        elif isinstance(layer, nn.BatchNorm2d):
            layer.weight.data.clamp_(min=0.3)
    return trunk.eval().requires_grad_(False)


def shift(trunk):
    """Return how many pixels from the image's middle the middle of the map takes its input."""
    side, cells = 4 * trunk.stride + (not trunk.tiles_image), 4 + (not trunk.tiles_image)
    noise = 255 * torch.rand(1, 3, side, side)
    images = torch.cat([noise, noise.flip(2, 3)]).requires_grad_()
    features = last_map(with_mirrored_kernels(trunk), trunk.scale_input(images))
    assert features.shape[2:] == (cells, cells)
    middle = features[..., 2:3, 2:3] if cells == 5 else features[..., 1:3, 1:3]
    (gradient,) = torch.autograd.grad((middle * torch.randn(middle.shape[1], 1, 1)).sum(), images)
    places = torch.arange(side) - (side - 1) / 2
    profiles = (gradient.abs().sum((0, 1, axis)) for axis in (2, 3))
    return max(abs(float(profile @ places / profile.sum())) for profile in profiles)


@pytest.mark.parametrize(
    ("name", "stride", "pixels"),
    [
        ("test_resnet", 8, 0.01),  # pooled shortcuts, as ResNet-D's, two of them dilated
        ("test_resnet", 16, 0.01),
        ("test_nfnet", 16, 0.01),
        ("dla46x_c", 16, 0.01),  # 2×2 max pools beside strided convs
        ("ese_vovnet19b_slim_dw", 16, 0.01),  # 3×3 max pools with no padding
        ("convnext_zepto_rms_ols", 8, 1),  # a centred stem before 2×2 convs
        ("vit_tiny_r_s16_p8_224", 16, 1),  # TensorFlow's padding before patches
        ("hgnetv2_b0", 16, 1),  # a stem that pads one side
        ("resnet18d", 16, 0.01),
        ("poolformerv2_s12", 16, 0.01),  # a 7×7 kernel with a padding of 2
        ("densenet121", 16, 1),
    ],
)
@pytest.mark.slow("resnet18d", "poolformer", "densenet", "vit", "hgnet")
def test_a_family_with_mixed_grids_is_not_shifted(name, stride, pixels):
    assert shift(TimmTrunk(name, stride)) < pixels


@pytest.mark.parametrize("setting", ["ALIGN_LAYERS", "FIT_INPUT"])
def test_either_setting_leaves_timms_own_layers_and_their_shift(setting):
    trunk = network("timm:test_resnet", MODEL={setting: False, "OUTPUT_STRIDE": 16}).first_trunk()
    reference, x = (
        timm.create_model("test_resnet", output_stride=16).eval(),
        torch.rand(1, 3, 64, 96),
    )
    weights.load_trunk(trunk.eval(), reference.state_dict(), "timm")
    torch.testing.assert_close(last_map(trunk, x), reference.forward_features(x))
    assert shift(trunk) > 5
