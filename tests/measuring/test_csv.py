import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from unite.measuring.tables import cell, columns_of, read_rows, text_of

NAMES = ["=x", "+1", "-x", "@x", " =x", "007", "1e5", "1-2", "May 5", "NA", "nan", "None", "TRUE"]
PLAIN = ["weed", "12", "a,b", 'say "hi"', "two\nlines", "雑草", "Größe"]


def written(rows, path):
    path.write_bytes("".join(text_of(rows)).encode())
    return path


def test_only_the_names_that_a_program_would_change_get_an_apostrophe():
    assert [cell("class", name) for name in NAMES] == [f"'{name}" for name in NAMES]
    assert [cell("class", name) for name in PLAIN] == PLAIN
    files = [f"{name}.jpg" for name in NAMES]
    assert [cell("image", name) for name in files] == [f"'{n}" for n in files[:5]] + files[5:]


@given(st.sampled_from([*NAMES, *PLAIN, "'", "'weed"]) | st.text("'=1a ,\"\r\n", min_size=1))
def test_names_come_back_as_they_were(tmp_path_factory, name):
    rows = [{"image": name, "class": name, "count": None, "area": 0.25}]
    path = tmp_path_factory.getbasetemp() / "names.csv"
    assert list(read_rows(written(rows, path))) == rows


def test_numbers_have_the_digits_that_matter():
    values = [1 / 3, 4e-4 / 3, 123456789.4, 200.0, np.float32(0.1), math.inf, np.nan, 2**40]
    texts = ["0.333333", "0.000133333", "123456789", "200", "0.1", "", "", "1099511627776"]
    assert [cell("area", value) for value in values] == texts
    assert cell("y", 5_300_123.456) == "5300123.456"


def test_a_column_that_only_some_rows_have_keeps_its_place():
    keys = [("image", "mean_1", "unit"), ("image", "mean_1", "mean_2", "unit", "frame")]
    assert columns_of(keys) == ["image", "frame", "mean_1", "mean_2", "unit"]
