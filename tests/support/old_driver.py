"""A machine whose GPUs torch counts, but whose driver is too old for it."""

import os

PRELUDE = """
import torch, torch._dynamo
def too_old(*_, **__):
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Update.")
torch.cuda.device_count = lambda: 2
torch.cuda.get_rng_state = torch.cuda.set_rng_state = torch.cuda.set_device = too_old
torch._C._cuda_init = too_old
"""


def variables(folder, path):
    """Its environment, with an nvidia-smi in `folder` ahead of `path`."""
    script = folder / "nvidia-smi"
    script.write_text('#!/bin/sh\ncase "$*" in *driver_version*) echo 470.57.02;; esac\n')
    script.chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{path}", "CUDA_VISIBLE_DEVICES": "0,1"}
