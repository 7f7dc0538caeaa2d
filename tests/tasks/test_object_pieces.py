"""Decoding in pieces gives the objects of the whole field, wherever the pieces' borders lie."""

import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support.fields import discs, field_for
from unite.modules import Predictor
from unite.tasks.objects import decoding, groups, pieces


def random_field(seed, size):
    """Smooth noise has large, bent and broken groups. Rough noise has long round trips."""
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.randn(
        1, 3, *(side // (1, 3, 9, 27)[seed % 4] + 2 for side in size), generator=generator
    )
    output = F.interpolate(coarse, size, mode="bicubic")
    output[:, 0] += seed % 3
    return decoding.field_of(output)[0].numpy()


def cut_into(monkeypatch, height, width):
    monkeypatch.setattr(pieces, "_TALLEST", height)
    monkeypatch.setattr(pieces, "_WIDEST", width)


@pytest.mark.parametrize("seed", range(24))
def test_pieces_give_the_ids_and_the_scores_of_the_whole(seed, monkeypatch):
    rng, stride = np.random.default_rng(seed), (1, 1, 1, 2, 4)[seed % 5]
    field = random_field(seed, tuple(map(int, rng.integers(70 * stride, 110 * stride, 2))))
    if seed < 12:  # so that every group is compared
        monkeypatch.setattr(groups, "_LEAST_SCORE", 0)
    cut_into(monkeypatch, *rng.permutation([rng.integers(3, 12), rng.integers(20, 50)]))
    whole, joined = decoding.decode(field, stride), pieces.decode_in_pieces(field, stride)
    assert np.array_equal(joined.ids, whole.ids)
    assert np.array_equal(joined.scores, whole.scores)
    assert np.array_equal(np.unique(np.append(whole.ids, 0)), np.arange(len(whole.scores) + 1))


def test_the_longest_round_trip_is_seen_from_every_border(monkeypatch):
    monkeypatch.setattr(groups, "_LEAST_SCORE", 0)
    field, step = np.zeros((3, 40, 60), np.int8), decoding._STEP
    for row in (10, 15):  # two loops of 12 steps, which only their being ends can join
        for k in range(5):
            field[:, row, 20 + step * k] = 100, 100, 0
            field[:, row + step, 20 + step * (k + 1)] = 100, -100, 0
        field[:, row, 20 + 5 * step], field[:, row + step, 20] = (100, 0, 100), (100, 0, -100)
    assert decoding.decode(field).ids.max() == 1
    for width in range(17, 34):
        cut_into(monkeypatch, 13, width)
        assert np.array_equal(pieces.decode_in_pieces(field).ids, field[0] > 0)


def test_an_object_over_many_pieces_stays_one_and_an_empty_field_has_none(monkeypatch):
    cut_into(monkeypatch, 16, 24)
    ids = discs((90, 180), 90)
    assert np.array_equal(pieces.decode_in_pieces(field_for(ids)).ids, ids)
    empty = pieces.decode_in_pieces(np.zeros((3, 50, 70), np.int8))
    assert not empty.ids.any()
    assert not len(empty.scores)


@pytest.mark.parametrize("stride", [2, 4, 8])
def test_a_stride_keeps_the_objects_and_their_full_size_outlines(stride):
    ids = discs((192, 288), 96)[:-3, :-5]
    decoded = decoding.decode(field_for(ids), stride).ids
    assert np.array_equal(decoded > 0, ids > 0)
    assert (decoded == ids).mean() > 0.999
    assert decoded.max() == 6


@pytest.mark.parametrize(
    ("short_side", "scales", "zoom", "stride"),
    [
        (0, [1.0], None, 1),
        (0, [0.6], None, 1),
        (0, [0.5], None, 2),
        (500, [1.0], None, 4),
        (500, [1.0, 2.0], None, 2),
        (9000, [1.0], None, 1),
        (500, [1.0], (0.1, 0.125), 8),
        (0, [1.0], (0.001, 0.001), 64),
    ],
)
def test_the_stride_is_never_coarser_than_the_networks_pixels(short_side, scales, zoom, stride):
    predictor = Predictor(None, short_side, scales=scales)
    assert (predictor.zoomed(zoom, (-1, -1)) if zoom else predictor).stride((3000, 4000)) == stride


def test_the_memory_grows_by_a_few_numbers_for_each_object():
    tile, peaks = field_for(discs((8, 8), 8)), []

    def read(rows, columns):
        return tile[:, np.array(rows) % 8][..., np.array(columns) % 8]

    for height in (512, 512, 4096):  # the first imports SciPy
        tracemalloc.start()
        joining = pieces.Pieces((height, 1024), read, 1)
        for top in range(0, height, 256):
            joining.add(range(top, top + 256), range(1024))
        assert len(joining.finish()[1]) == height * 1024 // 64
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 60 * (4096 - 512) * 1024 // 64
