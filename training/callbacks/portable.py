"""Make Determined's state open anywhere: with `weights_only`, on one slot, with no data."""

from typing import Any

from determined.pytorch import PyTorchCallback
from torch import Tensor
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from unite.building.named_tasks import class_name_keys
from unite.settings.layers import flatten
from unite.settings.schema import PER_TASK, SCHEMA, has
from unite.training.state import TrialState


class Portable(PyTorchCallback):
    def __init__(self, state: TrialState, hparams: dict[str, Any]) -> None:
        self._settings, self._hparams = flatten(state.cfg), hparams

    def on_checkpoint_save_start(self, checkpoint: dict[str, Any]) -> None:
        # Determined saves these to build the trial again, perhaps where the data set is not.
        lists = ("MTL.TASKS", *(key for key in SCHEMA if has(key, PER_TASK)))
        for key in (*class_name_keys(self._settings).values(), *lists, "INPUT_STRETCH"):
            self._hparams[key] = self._settings[key]
        # Determined loads with weights_only, which refuses the NumPy array that it saved here.
        name, keys, *rest = checkpoint["rng_state"]["np_rng_state"]
        checkpoint["rng_state"]["np_rng_state"] = (name, keys.tolist(), *rest)
        for schedule in checkpoint["lr_schedulers_state_dict"]:
            schedule.pop("anneal_func", None)  # in torch 2.3, this pickles the whole scheduler
        consume_prefix_in_state_dict_if_present(checkpoint["models_state_dict"][0], "module.")
        checkpoint.update(_on_cpu(checkpoint, {}))


def _on_cpu(value: Any, moved: dict[Any, Tensor]) -> Any:
    """Return a copy on the CPU, since an optimiser shares its state dict's inner dicts.

    A tensor that several branches share stays one tensor, and so is saved once.
    """
    if isinstance(value, dict):
        return {key: _on_cpu(inner, moved) for key, inner in value.items()}
    if isinstance(value, list):
        return [_on_cpu(inner, moved) for inner in value]
    if not isinstance(value, Tensor) or value.is_cpu:
        return value
    if (place := (value.data_ptr(), value.dtype, value.shape, value.stride())) not in moved:
        moved[place] = value.cpu()
    return moved[place]
