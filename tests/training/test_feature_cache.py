import errno
import os

import pytest
import torch

from tests.support.models import as_if_trained, network
from unite.modules.execution import Execution
from unite.modules.precision import Precision
from unite.training.feature_cache import FeatureCache
from unite.utils.cache_folder import describe
from unite.utils.errors import RunError

CPU = torch.device("cpu")


def frozen(backbone="Mini", **model):
    torch.manual_seed(0)
    return network(backbone, MODEL={"FROZEN_STAGES": 4} | model)


def images():
    return torch.randint(256, (3, 3, 40, 56), dtype=torch.uint8)


def files(folder):
    return sorted(path for path in folder.glob("*/*/**/*") if path.is_file())


@pytest.mark.parametrize(("backbone", "stages"), [("Mini", 4), ("Mini", -1), ("DINOv2S", 3)])
@torch.no_grad()
def test_it_gives_the_networks_outputs_and_computes_each_view_once(tmp_path, backbone, stages):
    net, batch = as_if_trained(frozen(backbone, FROZEN_STAGES=stages)), images()
    first = FeatureCache(net, tmp_path, CPU)(batch)
    for task, output in net.head_outputs(batch, first).items():
        expected = net.head_outputs(batch)[task]
        assert 0 < (output - expected).norm() < 2e-3 * expected.norm()

    cache = FeatureCache(net, tmp_path, CPU)
    assert cache.bytes_held() == pytest.approx(3 * cache.bytes_for(batch[0]), abs=3 * 1024)
    net.frozen_features = None
    again = cache(batch[[2, 0]])
    torch.testing.assert_close(again, [part[[2, 0]] for part in first], rtol=0, atol=0)


def test_any_change_to_a_view_gives_it_another_file(tmp_path):
    cache, image = FeatureCache(frozen(), tmp_path, CPU), images()[:1]
    touched = image.clone()
    touched[0, 2, -1, -1] ^= 1
    for view in (image, touched, image.flip(3), image.reshape(1, 3, 56, 40), image.clone()):
        cache(view)
    assert len(files(tmp_path)) == 4


@torch.no_grad()
def test_the_key_follows_all_that_is_frozen_and_nothing_else(tmp_path):
    def key(change=lambda _: None, **model):
        change(net := frozen(**model))
        return FeatureCache(net, tmp_path, CPU).folder

    def block(net, stage):
        return net.first_trunk().stages[stage][0]

    others = [
        key(lambda net: block(net, 3).conv.weight[-1, -1, -1, -1].add_(1e-6)),
        key(lambda net: block(net, 0).norm.running_var[0].mul_(2)),
        key(lambda net: net.first_trunk().mean[1].add_(1)),
        key(lambda net: net.first_trunk().set_extra_state(torch.tensor(1e-5))),
        key(lambda net: net.set_execution(Execution(Precision(torch.bfloat16)))),
        key(lambda net: setattr(net.first_trunk(), "scale_input", lambda x: x.flip(1) / 64 - 2)),
        key(OUTPUT_STRIDE=16),
        key(FROZEN_STAGES=3),
        key(FROZEN_STAGES=5),
        key(FROZEN_STAGES=5, N_ADAPTERS=2),
    ]
    assert len({key(), *others}) == len(others) + 1
    assert key(lambda net: block(net, 4).conv.weight.add_(1)) == key()
    assert key(lambda net: net.to(memory_format=torch.channels_last)) == key()
    assert key(FUSION="shared") == key()


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_file_that_was_cut_short_is_made_again(tmp_path, kept):
    cache, image = FeatureCache(frozen(), tmp_path, CPU), images()[:1]
    expected = cache(image)
    (path,) = files(tmp_path)
    whole = path.read_bytes()
    path.write_bytes(whole[:kept])
    torch.testing.assert_close(cache(image), expected, rtol=0, atol=0)
    assert path.read_bytes() == whole


def test_a_file_is_absent_until_it_is_whole_and_a_full_disk_is_named(tmp_path, monkeypatch):
    cache = FeatureCache(frozen(), tmp_path, CPU)

    def full(_):
        assert cache.bytes_held() == 0
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunError, match=r"CACHE.DIR.*No space left"):
        cache(images())
    assert not files(tmp_path)


@torch.no_grad()
def test_features_beyond_half_precision_are_kept_whole(tmp_path):
    net, batch = frozen(), images()
    net.first_trunk().stages[3][0].norm.bias.fill_(1e5)
    cached = FeatureCache(net, tmp_path, CPU)(batch)
    torch.testing.assert_close(cached[-1], net.frozen_features(batch)[-1])


def test_the_limit_holds_after_the_cache_is_cleared_during_a_run(tmp_path):
    net = frozen()
    limit = 4.5 * FeatureCache(net, tmp_path, CPU).bytes_for(images()[0])
    cache = FeatureCache(net, tmp_path, CPU, limit)
    for n_batches in (1, 4, 4):
        for _ in range(n_batches):
            cache(images())
        held = sum(path.stat().st_size for path in files(tmp_path))
        assert limit / 2 < held <= limit
        assert describe(tmp_path, clear=True)["bytes"] == held
