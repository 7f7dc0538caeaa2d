"""Loading state dicts, from other projects or from this one, into a branch.

Each loader returns the number of tensors that it loaded. `source` names the state in errors.
"""

from collections.abc import Mapping, Sequence
from hashlib import sha256

import torch
from torch import Tensor, nn

from unite.modules.blocks import NORM_EPS
from unite.modules.branch import Branch
from unite.modules.trunks.base import Trunk, TrunkWithEps
from unite.modules.trunks.low_rank import fitted_to, is_low_rank
from unite.modules.trunks.vgg import VGG16, rename_block
from unite.utils.errors import UserError

State = Mapping[str, Tensor]

_TORCHVISION_EPS = 1e-5
_MTL_NAS_CONVS = (0, 3, 8, 11, 16, 19, 22, 27, 30, 33, 37, 40, 43)
_MTL_NAS_MEAN = (122.679, 116.669, 104.007)


def load_trunk(
    trunk: Trunk,
    state: State,
    source: str,
    mean: Sequence[float] = (),
    std: Sequence[float] = (),
) -> int:
    """Load a state dict with the publisher's keys, or a Trunk's own, which has its scaling."""
    if {"mean", "std"} <= state.keys():
        return _load_whole(trunk, state, source)
    mean, std = mean or trunk.mean.tolist(), std or trunk.std.tolist()
    return _load_foreign(trunk, trunk.rename_pretrained(state), source, mean, std, _TORCHVISION_EPS)


def load_branch(branch: Branch, state: State, source: str) -> int:
    """Load a Branch's state dict: the whole trunk, and as much of the rest as has our shapes."""
    taken = _load_whole(branch.trunk, under(state, "trunk."), source)
    if branch.adapters:
        taken += _load_what_fits(branch.adapters, under(state, "adapters."))
    return taken + _load_what_fits(branch.head, under(state, "head."))


def is_mtl_nas(state: State) -> bool:
    """Return whether `state` has the keys of the MTL-NAS project's VGG-16."""
    return f"features.{_MTL_NAS_CONVS[-1]}.weight" in state


def load_mtl_nas(branch: Branch, state: State, source: str, fc8: bool) -> int:
    """Load a VGG-16 LargeFOV as the MTL-NAS project publishes it, with or without FC8."""
    if not isinstance(branch.trunk, VGG16):
        raise UserError(f"{source} holds a VGG-16. Set MTL.BACKBONE_TYPE to VGG16V1.")
    renamed = branch.trunk.rename_flat(state, _MTL_NAS_CONVS)
    taken = _load_foreign(branch.trunk, renamed, source, _MTL_NAS_MEAN, (1, 1, 1), NORM_EPS)
    head = rename_block(state, "head", 0, "fc6") | rename_block(state, "head", 4, "fc7")
    output = under(state, "head.8.") if fc8 else under(branch.head.state_dict(), "fc8.")
    head |= {f"fc8.{key}": tensor for key, tensor in output.items()}
    return taken + _load_whole(branch.head, head, source) - (0 if fc8 else len(output))


def under(state: State, prefix: str) -> dict[str, Tensor]:
    """Return the entries whose keys start with `prefix`, with that prefix removed."""
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def fingerprint(module: nn.Module) -> str:
    """Return a hash of the module's state, which does not depend on device or memory format."""
    digest = sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def _load_foreign(
    trunk: Trunk, state: State, source: str, mean: Sequence[float], std: Sequence[float], eps: float
) -> int:
    implied = {"mean": torch.tensor(mean), "std": torch.tensor(std)}
    if isinstance(trunk, TrunkWithEps):
        implied["_extra_state"] = torch.tensor(eps, dtype=torch.float64)
    return _load_whole(trunk, {**state, **implied}, source) - len(implied)


def _load_whole(module: nn.Module, state: State, source: str) -> int:
    state = fitted_to(state, module.state_dict())
    # Files from before torch 0.4.1 have no batch counters, and a fixed momentum never reads them.
    # A low-rank update starts at zero.
    expected = {
        key: tensor
        for key, tensor in module.state_dict().items()
        if key in state or not (_is_counter(key) or is_low_rank(key))
    }
    faults = [f"{key} is missing" for key in expected if key not in state]
    for key, tensor in state.items():
        if key not in expected:
            faults.append(f"{key} has no place in the model")
        elif tensor.shape != expected[key].shape:
            faults.append(f"{key} is {list(tensor.shape)}, not {list(expected[key].shape)}")
        elif not tensor.isfinite().all():
            faults.append(f"{key} is not finite")
    if faults:
        more = f", and {len(faults) - 1} more tensors are wrong" if len(faults) > 1 else ""
        raise UserError(
            f"{source} does not fit this {type(module).__name__}: {faults[0]}{more}. "
            "Give MTL.WEIGHT_PER_TASK weights that were made for MTL.BACKBONE_TYPE and the task."
        )
    module.load_state_dict(state, strict=False)
    return len(state)


def _load_what_fits(module: nn.Module, state: State) -> int:
    expected = module.state_dict()
    fitting = {k: v for k, v in state.items() if k in expected and v.shape == expected[k].shape}
    module.load_state_dict(fitting, strict=False)
    return len(fitting)


def _is_counter(key: str) -> bool:
    return key.endswith("num_batches_tracked")
