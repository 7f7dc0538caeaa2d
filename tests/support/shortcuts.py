"""Quicker ways through the work that each of the tests' many tiny runs repeats.

In a real run that work is too little to notice. In a tiny one it is a third of the time. The
shortcuts hold only in pytest's own process, and `make test-all` takes none.
"""

import io
import os
import pickle
import shutil
from pathlib import Path

import pytest
from determined import util
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import _weights_only_unpickler as weights_only
from torch.utils.tensorboard import summary

from unite.data.synthetic import rooms

_MOST_PIXELS_TO_KEEP = 100 * 100


def apply(patch):
    patch.setattr(weights_only, "Unpickler", _WeightsUnpickler)
    patch.setattr(summary, "make_image", _as_jpeg)
    patch.setattr(util, "write_user_code", _linking(util.write_user_code))
    patch.setattr(Figure, "get_layout_engine", lambda _: None)  # which draws each chart twice
    patch.setattr(rooms, "render", _remembering(rooms.render))


class _AllowedNames(pickle.Unpickler):
    def find_class(self, module, name):
        return weights_only._get_allowed_globals()[f"{module}.{name}"]


class _WeightsUnpickler(weights_only.Unpickler):
    """torch's is written in Python. It still judges every file that the one in C fails on."""

    def __init__(self, file, **options):
        super().__init__(file, **options)
        self._file = file

    def load(self):
        start = self._file.tell()
        try:
            in_c = _AllowedNames(self._file, encoding=self.encoding)
            in_c.persistent_load = self.persistent_load
            with pytest.MonkeyPatch.context() as patch:  # torch would ask anew for each tensor
                patch.setattr("torch._guards.detect_fake_mode", lambda *_: None)
                return in_c.load()
        except Exception:
            self._file.seek(start)
            return super().load()


def _as_jpeg(pixels, **_):
    """TensorBoard's PNG is slow to compress, and its checksum is computed in Python."""
    Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG")
    sizes = dict(zip(("height", "width", "colorspace"), pixels.shape, strict=True))
    return Summary.Image(**sizes, encoded_image_string=jpeg.getvalue())


def _linking(write_user_code):
    """A local run works in a temporary copy of its code, so its checkpoints can link to that."""

    def link_or_copy(source, target):
        try:
            os.link(source, target)
        except OSError:
            shutil.copy2(source, target)

    def write(checkpoint, on_cluster):
        if on_cluster or not Path.cwd().name.startswith("unite-") or Path(".detignore").exists():
            return write_user_code(checkpoint, on_cluster)
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(".", checkpoint / "code", ignore=ignore, copy_function=link_or_copy)

    return write


def _remembering(render):
    rendered = {}

    def render_once(scene, size):
        if size[0] * size[1] > _MOST_PIXELS_TO_KEEP:
            return render(scene, size)
        if (key := pickle.dumps((scene, size))) not in rendered:
            rendered[key] = render(scene, size)
        return {name: values.copy("K") for name, values in rendered[key].items()}

    return render_once
