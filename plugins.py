"""What a plug-in imports: the base classes, `register` and `check_part`.

docs/extending.md is the guide.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from unite.data.sampling.transforms import TRANSFORMS, Transform
from unite.modules.backbones import BACKBONES, HEADS, Backbone
from unite.modules.fusion.mixing import FusionLayer
from unite.modules.fusion.table import FUSIONS, Fusion
from unite.modules.heads.base import Head
from unite.modules.trunks.base import Trunk
from unite.settings.schema import TASK_SETTINGS
from unite.settings.values import of_option, parse
from unite.tasks import KINDS, LOSSES, Loss, Task
from unite.training.callbacks.base import Callback
from unite.utils import parts
from unite.utils.errors import UserError
from unite.utils.isolation import isolated
from unite.utils.parts import Option

__all__ = [
    "Callback",
    "FusionLayer",
    "Head",
    "Loss",
    "Option",
    "Task",
    "Transform",
    "Trunk",
    "check_part",
    "register",
]

_Class = TypeVar("_Class", bound=type)
_ROLES = {
    Trunk: parts.TRUNK,
    Head: parts.HEAD,
    FusionLayer: parts.FUSION,
    Loss: parts.LOSS,
    Task: parts.KIND,
    Transform: parts.TRANSFORM,
    Callback: parts.CALLBACK,
}
_TABLES: tuple[dict[str, Any], ...] = (BACKBONES, HEADS, FUSIONS, LOSSES, KINDS, TRANSFORMS)


def register(name: str) -> Callable[[_Class], _Class]:
    """Return a class decorator that makes a part known under `name`.

    Args:
        name: What the settings call the part. It has letters, digits, `_` and `-`.

    Returns:
        A decorator for a subclass of Trunk, Head, FusionLayer, Loss, Task, Transform or Callback.

    Raises:
        UserError: If the name is taken, the class has another base, or an option is unsound.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]*", name)):
        raise UserError(f'{name!r} cannot name a part. Write, for example, @register("my-part").')

    def add(cls: _Class) -> _Class:
        role = next((role for base, role in _ROLES.items() if issubclass(cls, base)), None)
        if role is None:
            bases = ", ".join(base.__name__ for base in _ROLES)
            raise UserError(f"{cls.__name__} must be a subclass of one of {bases}.")
        part, earlier = parts.Part(role, cls, parts.source_of(cls)), parts.PARTS.get(name)
        is_defined_again = earlier and (earlier.role, earlier.source) == (role, part.source)
        if not is_defined_again and (earlier or any(name in table for table in _TABLES)):
            owner = (earlier.source or "this script") if earlier else "unite"
            raise UserError(f"{owner} already has a part called {name!r}. Choose another name.")
        _check_options(name, part)
        _add_to_its_table(name, part)
        parts.PARTS[name] = part
        return cls

    return add


def _check_options(name: str, part: parts.Part) -> None:
    if not isinstance(part.options, tuple | list):
        raise UserError(f"The options of {name} must be a tuple. Add a comma: (Option(...),).")
    of_other_kinds = {o.name: o for n, kind in KINDS.items() if n != name for o in kind.options}
    for option in part.options:
        if not re.fullmatch(r"[A-Z][A-Z0-9_]*", option.name):
            raise UserError(f"Write the option {option.name!r} of {name} in capitals.")
        parse(of_option(option), option.default, option.name, f"The default in {name}")
        is_taken = option.name in TASK_SETTINGS or of_other_kinds.get(option.name, option) != option
        if part.role == parts.KIND and is_taken:
            raise UserError(f"Another kind of task has an option {option.name}. Rename {name}'s.")


def _add_to_its_table(name: str, part: parts.Part) -> None:
    cls = part.cls
    if part.role == parts.TRUNK:
        with torch.device("meta"):  # which makes no weights
            trunk = cls(16, **{option.name.lower(): option.default for option in part.options})
        BACKBONES[name] = Backbone(
            cls,
            "pyramid" if trunk.is_transformer else "deeplab-v3-plus",
            n_stages=len(trunk.stages),
            default_weights=cls.default_weights,
            is_transformer=trunk.is_transformer,
            fuses_residually=True,
        )
    elif part.role == parts.HEAD:
        HEADS[name] = cls
    elif part.role == parts.FUSION:
        FUSIONS[name] = Fusion(lambda at, **options: cls(at.channels, at.n_tasks, **options))
    elif part.role == parts.LOSS:
        LOSSES[name] = cls
    elif part.role == parts.TRANSFORM:
        TRANSFORMS[name] = cls
    elif part.role == parts.KIND:
        cls.kind, KINDS[name] = name, cls
        parts.TASK_OPTIONS.update((option.name, option) for option in part.options)


@isolated()
def check_part(name: str, *, settings: Mapping[str, Any] | None = None) -> list[str]:
    """Check that a part keeps the contract that training, loading and exporting rely on.

    It trains a small model with the part for a few steps, on made-up data. This takes seconds.

    Args:
        name: A trunk, head, fusion layer, loss, kind of task or transform, or `timm:NAME`.
        settings: Settings for that model, such as the part's options.

    Returns:
        The names of the checks that it has passed.

    Raises:
        UserError: At the first check that fails. The message says which, and what to change.
    """
    from unite.training.contract import check_contract

    return check_contract(name, settings or {})
