import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from unite.modules import UNITELayer


def test_matches_the_published_layer_in_outputs_and_gradients(shared):
    files = sorted((shared / "data" / "unite-layer").glob("*.npz"))
    assert len(files) >= 6
    for path in files:
        similarity, reconstruct, tasks, patches, order = path.stem.split("_")
        ref = {key: torch.from_numpy(value) for key, value in np.load(path).items()}
        n = int(tasks.removesuffix("tasks"))
        layer = UNITELayer(
            ref["x_0"].shape[1],
            n,
            [int(count) for count in patches.split("x")],
            similarity=similarity,
            reconstruct=reconstruct,
            norm_first=order == "bn-first",
        ).double()
        for i, mix in enumerate(layer.mixes):
            mix.conv.weight.data = ref[f"W_{i}"][..., None, None]
            mix.norm.weight.data, mix.norm.bias.data = ref[f"gamma_{i}"], ref[f"beta_{i}"]
        if similarity == "additive":
            for pair, module in layer.similarities.items():
                module.A.weight.data, module.B.weight.data = ref[f"A_{pair}"], ref[f"B_{pair}"]
                module.v.data = ref[f"v_{pair}"]
        xs = [ref[f"x_{i}"].requires_grad_() for i in range(n)]
        ys = layer(xs)
        torch.autograd.backward(ys, [ref[f"dy_{i}"] for i in range(n)])
        for i in range(n):
            assert (ys[i] - ref[f"y_{i}"]).abs().max() < 1e-7, path.name
            assert (xs[i].grad - ref[f"dx_{i}"]).abs().max() < 1e-7, path.name


def by_loops(layer, maps, counts, similarity, reconstruct, context_from):
    """The input of each task's mix for one image, patch by patch, from docs/model.md."""
    channels, height, width = maps[0].shape
    h, w = math.ceil(height / counts[0]), math.ceil(width / counts[1])
    corners = list(itertools.product(range(0, height, h), range(0, width, w)))

    def patch(i, p):
        return maps[i][:, corners[p][0] : corners[p][0] + h, corners[p][1] : corners[p][1] + w]

    def raw(i, p):
        full = torch.zeros(channels, h, w, dtype=torch.float64)
        full[:, : patch(i, p).shape[1], : patch(i, p).shape[2]] = patch(i, p)
        return full

    def score(i, j, p, q):
        if i > j:
            return score(j, i, q, p)
        module = layer.similarities[f"{i}_{j}"]
        s, t = patch(i, p).mean((1, 2)), patch(j, q).mean((1, 2))
        if similarity == "additive":
            return module.v @ torch.tanh(module.A.weight @ s + module.B.weight @ t)
        if similarity == "bilinear":
            return s @ module.M @ t / math.sqrt(channels)
        return (raw(i, p) * raw(j, q)).sum() / math.sqrt(channels * h * w)

    def value(i, p):
        if reconstruct == "raw" or similarity == "scaled-dot":
            return raw(i, p)
        return patch(i, p).mean((1, 2), keepdim=True).expand(-1, h, w)

    def context(i, j):
        result, every = torch.zeros(channels, height + h, width + w).double(), range(len(corners))
        for here, (top, left) in enumerate(corners):
            if context_from == "own":
                scores, source = [score(i, j, p, here) for p in every], i
            else:
                scores, source = [score(i, j, here, q) for q in every], j
            shares = torch.stack(scores).softmax(0)
            result[:, top : top + h, left : left + w] = sum(
                shares[k] * value(source, k) for k in every
            )
        return result[:, :height, :width]

    tasks = range(len(maps))
    return [torch.cat([maps[i], *(context(i, j) for j in tasks if j != i)]) for i in tasks]


@pytest.mark.parametrize("similarity", ["additive", "scaled-dot", "bilinear"])
@given(
    reconstruct=st.sampled_from(["unpool", "raw"]),
    context_from=st.sampled_from(["own", "other"]),
    n_tasks=st.integers(2, 4),
    size=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    counts=st.tuples(st.integers(1, 4), st.integers(1, 3)),
)
@torch.no_grad()
def test_any_size_follows_the_formulas(
    similarity, reconstruct, context_from, n_tasks, size, counts
):
    options = {"similarity": similarity, "reconstruct": reconstruct, "context_from": context_from}
    layer = UNITELayer(3, n_tasks, counts, **options).double().eval()
    for parameter in layer.parameters():
        parameter.normal_()
    maps = list(torch.randn(n_tasks, 1, 3, *size, dtype=torch.float64))
    joined = by_loops(layer, [x[0] for x in maps], counts, **options)
    for y, mix, x in zip(layer(maps), layer.mixes, joined, strict=True):
        torch.testing.assert_close(y, mix(x[None]))


@pytest.mark.parametrize(
    ("weights", "gains"),
    [
        ([0.9, 0.1], [[0.9, 0.1], [0.9, 0.1]]),
        ([0.8, 0.2], [[0.8, 0.1, 0.1]] * 3),
        ([0.5, 0.3, 0.2], [[0.5, 0.3, 0.2], [0.3, 0.5, 0.2], [0.2, 0.5, 0.3]]),
    ],
)
def test_constant_initialisation(weights, gains):
    layer = UNITELayer(4, len(gains), init_weights=weights)
    for mix, row in zip(layer.mixes, gains, strict=True):
        expected = torch.kron(torch.tensor([row]), torch.eye(4))
        torch.testing.assert_close(mix.conv.weight[:, :, 0, 0], expected)


@pytest.mark.parametrize(("method", "variance"), [("xavier", 2 / 384), ("kaiming", 2 / 128)])
def test_random_initialisation(method, variance):
    weight = UNITELayer(128, 2, init_method=method).mixes[0].conv.weight
    assert weight.var().item() == pytest.approx(variance, rel=0.05)


def test_bilinear_starts_as_a_dot_product():
    layer = UNITELayer(4, 2, similarity="bilinear")
    assert torch.equal(layer.similarities["0_1"].M, torch.eye(4))


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_residual_layer_starts_as_the_identity_and_can_leave_it(norm_first):
    layer = UNITELayer(4, 2, residual=True, norm_first=norm_first)
    maps = list(torch.randn(2, 2, 4, 7, 5))
    outputs = layer(maps)
    assert all(map(torch.equal, outputs, maps))
    sum(y.square().sum() for y in outputs).backward()
    assert all(mix.norm.weight.grad.abs().min() > 0 for mix in layer.mixes)


def test_an_unknown_name_lists_the_valid_ones():
    with pytest.raises(ValueError, match="additive, scaled-dot, bilinear"):
        UNITELayer(4, 2, similarity="cosine")
