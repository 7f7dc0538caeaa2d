"""Quicker ways through the work that each of the tests' many tiny runs repeats.

In a real run that work is too little to notice. In a tiny one it is half of the time. The
shortcuts hold only in pytest's own process, and `make test-all` takes none.
"""

import copy
import hashlib
import io
import os
import pickle
import typing
from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import _weights_only_unpickler as weights_only
from torch.utils.tensorboard import summary

from unite.data.frames import spread
from unite.data.synthetic import rooms
from unite.storage import checkpoint
from unite.tasks.sheet import draw_sheet
from unite.training import local_run
from unite.training.callbacks import previews
from unite.utils import yaml_files
from unite.utils.trial_folders import INSTALLED

_MOST_PIXELS_TO_KEEP = 100 * 100
_MOST_BYTES_TO_KEEP, _MOST_STATES = 10**7, 24
_in_full = []


def apply(patch):
    patch.setattr(weights_only, "Unpickler", _WeightsUnpickler)
    patch.setattr(summary, "make_image", _as_jpeg)
    patch.setattr(local_run, "code_files", _few_files(local_run.code_files))
    patch.setattr(previews, "spread", _few_previews)
    patch.setattr(previews, "draw_sheet", _small_sheet)
    patch.setattr(checkpoint, "read_tensors", _reading_once(checkpoint.read_tensors))
    patch.setattr(yaml_files, "load_yaml", _parsing_once(yaml_files.load_yaml))
    patch.setattr(Figure, "get_layout_engine", lambda _: None)  # which draws each chart twice
    patch.setattr(rooms, "render", _remembering(rooms.render))
    _sparing_the_exporters(patch)


@contextmanager
def runs_in_full():
    """Give the block's runs all of the code in their checkpoints, and the whole samples.png."""
    _in_full.append(True)
    try:
        yield
    finally:
        _in_full.pop()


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


def _few_files(code_files):
    """A run copies unite's code at its start, and again into each checkpoint."""

    def files(folder):
        if _in_full or folder != INSTALLED:
            return code_files(folder)
        return [folder / "api.py", folder / "model_def.py"]

    return files


def _few_previews(frames, count):
    return spread(frames, count if _in_full else 2)


def _small_sheet(*contents):
    return draw_sheet(*contents) if _in_full else draw_sheet(*contents, height=40)


def _reading_once(read_tensors):
    """Each command reads its checkpoint twice, and many commands read the same one.

    A file counts as the same only if all of its bytes are, so a damaged one is read as usual.
    """
    states = {}

    def read(path, mmap=False):
        if not (mmap and os.access(path, os.R_OK) and path.is_file()):
            return read_tensors(path, mmap)
        if path.stat().st_size > _MOST_BYTES_TO_KEEP:
            return read_tensors(path, mmap)
        key = hashlib.sha1(path.read_bytes()).digest(), torch.load  # which some tests replace
        state = states.pop(key, None) or read_tensors(path)
        if not (
            isinstance(state, dict) and {checkpoint.RECORD_KEY, "models_state_dict"} <= {*state}
        ):
            return state
        states[key] = state
        if len(states) > _MOST_STATES:
            del states[next(iter(states))]
        return _copy_of_model(state)

    return read


def _copy_of_model(state):
    """Copy the weights and the record. Tensors that are one in the file stay one."""
    copies, weights = {}, copy.copy(state["models_state_dict"][0])
    for name, tensor in weights.items():
        if not torch.is_tensor(tensor):  # a module's extra state
            continue
        if (place := (tensor.data_ptr(), tensor.shape, tensor.stride())) not in copies:
            copies[place] = tensor.clone()
        weights[name] = copies[place]
    record = pickle.loads(pickle.dumps(state[checkpoint.RECORD_KEY]))
    return {"models_state_dict": [weights], checkpoint.RECORD_KEY: record}


def _parsing_once(load_yaml):
    parsed = {}

    def load(text, *arguments, **options):
        if (key := (text, repr(arguments[1:]), repr(options))) not in parsed:
            parsed[key] = load_yaml(text, *arguments, **options)
        return copy.deepcopy(parsed[key])

    return load


def _sparing_the_exporters(patch):
    """torch lists ONNX's operators anew for each export, and a .pt2's types for each node."""
    if torch.__version__ < "2.9" or not find_spec("onnxscript"):
        return
    export, load, registries = torch.onnx.export, torch.export.load, {}

    def export_onnx(*arguments, **options):
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        def once(_, opset_version):
            if opset_version not in registries:
                registries[opset_version] = make(opset_version)
            return registries[opset_version]

        make = ONNXRegistry.from_torchlib
        with mock.patch.object(ONNXRegistry, "from_torchlib", classmethod(once)):
            return export(*arguments, **options)

    def load_pt2(*arguments, **options):
        hints, look_up = {}, typing.get_type_hints

        def once(owner, *more, **named):
            if owner not in hints:
                hints[owner] = look_up(owner, *more, **named)
            return hints[owner]

        with mock.patch.object(typing, "get_type_hints", once):
            return load(*arguments, **options)

    patch.setattr(torch.onnx, "export", export_onnx)
    patch.setattr(torch.export, "load", load_pt2)


def _remembering(render):
    rendered = {}

    def render_once(scene, size):
        if size[0] * size[1] > _MOST_PIXELS_TO_KEEP:
            return render(scene, size)
        if (key := pickle.dumps((scene, size))) not in rendered:
            rendered[key] = render(scene, size)
        return {name: values.copy("K") for name, values in rendered[key].items()}

    return render_once
