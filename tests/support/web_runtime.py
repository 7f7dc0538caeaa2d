"""onnxruntime-web in Chromium, with its WebAssembly kernels."""

import base64
import os
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch

FILES = Path(sys.prefix, "web/package/dist")  # where `make browser` unpacks it
RUN = """async ([file, type, bytes, shape]) => {
  const ort = await import("/dist/ort.wasm.min.mjs");
  window[file] ??= await ort.InferenceSession.create(file);
  const raw = Uint8Array.fromBase64(bytes);
  const image = new ort.Tensor(type, type === "uint8" ? raw : new Float32Array(raw.buffer), shape);
  return Object.entries(await window[file].run({image})).map(([name, {type, data, dims}]) =>
    [name, type, new Uint8Array(data.buffer, data.byteOffset, data.byteLength).toBase64(), dims]);
}"""


@contextmanager
def web_runner(page, path):
    if not FILES.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs `make browser`")
    (path.parent / "dist").symlink_to(FILES)

    def run(image):
        pixels = image.numpy()
        given = [
            f"/{path.name}",
            str(pixels.dtype),
            base64.b64encode(pixels).decode(),
            pixels.shape,
        ]
        return {
            name: torch.tensor(np.frombuffer(base64.b64decode(data), kind).reshape(shape))
            for name, kind, data, shape in page.evaluate(RUN, given)
        }

    handler = partial(SimpleHTTPRequestHandler, directory=path.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            page.goto(f"http://127.0.0.1:{server.server_port}/")
            yield run
        finally:
            server.shutdown()
            (path.parent / "dist").unlink()
