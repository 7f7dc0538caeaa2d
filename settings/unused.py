"""Warning of settings that were given and can have no effect."""

import logging
from collections.abc import Iterable

from yacs.config import CfgNode

from unite.settings.layers import Layer, flatten
from unite.settings.named_tasks import involved, kind_of, option_keys
from unite.settings.schema import SCHEMA, TRAINING, has
from unite.tasks import KINDS

log = logging.getLogger("unite")


def warn_of_unused(cfg: CfgNode, layers: Iterable[Layer], trained: bool = False) -> None:
    """One line for each reason."""
    values, by_reason = flatten(cfg), dict[str, list[str]]()
    of_tasks = {key for kind in KINDS.values() for key in kind.run_settings}
    of_tasks |= {option.overrides for kind in KINDS.values() for option in kind.options}
    read = {f"TASKS.{name}.LOSS_FACTOR" for name in values["MTL.TASKS"]}
    for name in involved(values):
        read |= {f"TASKS.{name}.KIND", *option_keys(values, name).values()}
        read |= set(kind_of(values, name).run_settings)
    for key in dict.fromkeys(key for layer in layers if not layer.stored for key in layer.parsed()):
        if trained and has(key, TRAINING):
            reasons = ["after training"]
        elif key in of_tasks or key not in SCHEMA:
            reasons = [] if key in read else [f"on the tasks {', '.join(values['MTL.TASKS'])}"]
        else:
            reasons = [need.otherwise for need in SCHEMA[key].needs if not need.holds(values)]
        for reason in reasons[:1]:
            by_reason.setdefault(reason, []).append(key)
    for reason, keys in by_reason.items():
        log.warning("%s %s no effect %s.", ", ".join(keys), "have" if keys[1:] else "has", reason)
