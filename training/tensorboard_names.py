"""Name TensorBoard's curves so that they say the task and the unit."""

from collections.abc import Mapping

from unite.tasks import CROSS_TASK_LOSSES, Task
from unite.tasks.overall import OVERALL


def tensorboard_names(tasks: Mapping[str, Task]) -> dict[str, str]:
    """Return our name for each tag that Determined writes. TensorBoard groups by the `/` prefix."""
    names = {
        "loss": "all tasks/training loss",
        "validation_loss": "all tasks/validation loss",
        f"val_{OVERALL}": f"all tasks/validation {OVERALL} (% of the baselines)",
    }
    names |= {f"{name}_loss": f"all tasks/training loss {name}" for name in CROSS_TASK_LOSSES}
    for name, task in tasks.items():
        names[f"{name}_loss"] = f"{name}/training loss"
        names[f"{name}_weight"] = f"{name}/weight of its loss"
        metrics = zip(task.metric_names, task.reported, strict=True)
        for metric, reported in [("loss", f"{name}_loss"), *metrics]:
            unit = f" ({task.units[metric]})" if metric in task.units else ""
            tag = reported if reported.startswith("val") else f"val_{reported}"
            names[tag] = f"{name}/validation {metric}{unit}"
    return {f"Determined/{tag}": name for tag, name in names.items()}
