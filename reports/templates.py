"""Filling in the templates of this folder."""

from functools import partial
from pathlib import Path

from unite.utils.pages import render_in

render = partial(render_in, Path(__file__).parent)
