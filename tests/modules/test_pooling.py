import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.models import network
from unite.modules import BACKBONES
from unite.modules.pooling import AveragePool


class PaddedPools(TorchDispatchMode):
    """In any memory format, since which one a map has on a GPU is up to cuDNN."""

    found = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket.__name__ == "avg_pool2d":
            self.found += any(args[3:4] and args[3])
        return operation(*args, **kwargs or {})


def padded_pools(net):
    with PaddedPools() as watch:
        net(torch.zeros(2, 3, 65, 65, device="meta").to(memory_format=torch.channels_last))
    return watch.found


@pytest.mark.parametrize("backbone", BACKBONES)
def test_no_backbone_uses_the_pool_whose_gradient_cuda_gets_wrong(backbone):
    with torch.device("meta"):
        assert not padded_pools(network(backbone, **{"MTL.TASKS": ["normal"]}))


def test_that_pool_would_be_noticed():
    assert padded_pools(torch.nn.AvgPool2d(3, 1, padding=1))


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 2), st.booleans())
def test_it_equals_torchs_padded_pool(height, width, stride, count_padding):
    x = torch.randn(2, 3, height, width, dtype=torch.float64, requires_grad=True)
    ours = AveragePool(stride, count_padding)(x.to(memory_format=torch.channels_last))
    theirs = torch.nn.AvgPool2d(3, stride, 1, count_include_pad=count_padding)(x)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (ours, theirs)))
