"""The device of tests/gpu. `make gpu-check` sets it: to cuda, or to cpu for a rehearsal."""

import os

import torch

CHOSEN = os.environ.get("UNITE_TEST_DEVICE")
DEVICE = torch.device(CHOSEN or "cpu")
ON_GPU = DEVICE.type == "cuda"
