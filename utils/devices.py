"""Which device does the work."""

import torch


def default_device() -> torch.device:
    """This process's GPU if torch can use one, and else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
