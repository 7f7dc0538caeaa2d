"""Every kind of source gives its size, its bands and any window of its pixels."""

import pickle

import numpy as np
import pytest
import tifffile
from PIL import Image

from unite.data.sources import Window, as_source, source_at, sources_in
from unite.data.sources.inputs import read_input

BANDS = np.random.default_rng(0).integers(0, 256, (12, 20, 6), np.uint8)
RGB = BANDS[..., :3]


@pytest.fixture
def sources(tmp_path):
    """Return a source of each kind, with the values that it holds."""
    Image.fromarray(RGB).save(tmp_path / "a.png")
    np.save(tmp_path / "a.npy", RGB.transpose(2, 0, 1))
    tifffile.imwrite(tmp_path / "a.tif", BANDS, photometric="minisblack", planarconfig="contig")
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([RGB[::-1], RGB]), photometric="rgb")
    images = [tmp_path / "a.png", tmp_path / "a.npy", tmp_path / "stack.tif/0001.tif"]
    images += [RGB, Image.fromarray(RGB)]
    return [*((as_source(image), RGB) for image in images), (as_source(tmp_path / "a.tif"), BANDS)]


def test_a_window_has_the_files_own_bands(sources):
    for source, expected in sources:
        assert (*source.size, source.header.n_bands) == expected.shape
        assert np.array_equal(source.read().values, expected)
        values, valid = pickle.loads(pickle.dumps(source)).read(Window(2, 5, 3, 15))
        assert np.array_equal(values, expected[2:5, 5:])
        assert valid.shape == (3, 15)
        assert valid.all()


def test_every_source_gives_the_same_input(sources):
    for source, _ in sources:
        assert np.array_equal(read_input(source).permute(1, 2, 0), RGB)


@pytest.mark.parametrize("shape", [(2, 2), (2, 2, 3)])
def test_nan_is_not_valid(shape):
    values = np.ones(shape, np.float32)
    values.flat[-1] = np.nan
    assert as_source(values).read().valid.tolist() == [[True, True], [True, False]]


def test_a_page_knows_its_file_and_is_found_by_its_name(tmp_path):
    tifffile.imwrite(stack := tmp_path / "stack.tif", BANDS.transpose(2, 0, 1))
    pages = sources_in(stack)
    assert [(page.file, page.page) for page in pages] == [(stack, n) for n in range(6)]
    assert pages[3].name == f"{stack}/0003.tif"
    assert vars(source_at(stack / "0003.tif")) == vars(pages[3])
