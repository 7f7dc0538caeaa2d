"""Whether the errors that validation measured hold for a model as it is used now."""

from typing import Any

from unite.building import augmentation
from unite.data.sampling.augment import Augmentation
from unite.inference.trained import Trained
from unite.settings.layers import flatten
from unite.settings.migrations import upgrade_settings
from unite.tasks.measures import stored_measures

_CHANGING_PREDICTIONS = ("INFERENCE.", "INPUT_SHORT_SIDE", "INPUT_STRETCH")
_TRAIN_ON = "For an interval, train on from it: unite train DATA --from RUN"


def held_out_measures(trained: Trained) -> tuple[dict[str, Any], str]:
    """Return each task's `measures` of the held-out images, or else none and the reason."""
    record, now = trained.record, flatten(trained.cfg)
    before = upgrade_settings(flatten(record["settings"]))
    for key, value in now.items():
        if key.startswith(_CHANGING_PREDICTIONS) and value != before[key]:
            return (
                {},
                f"The errors were measured with another {key}. For an interval, leave it as it was",
            )
    if not any(task.measured_classes for task in trained.tasks.values()):
        return {}, "Validation does not measure this kind of task"
    if trained.is_exported:
        lacking = (
            "This file does not carry the model's errors. For an interval, predict with the run"
        )
        return record["measures"], "" if record["measures"] else lacking
    steps = [entry["step"] for entry in record["history"] if entry["kind"] == "validation"]
    if steps[-1:] != [record["step"]]:
        return {}, "This checkpoint was not validated. For an interval, let the run finish"
    if not (measures := stored_measures(record["details"])):
        return (
            {},
            f"The run is of an earlier release, which did not measure its errors. {_TRAIN_ON}",
        )
    if not validates_whole_images(trained):
        return (
            {},
            f"The TEST settings cropped or changed the held-out images. {_TRAIN_ON}, without them",
        )
    return measures, ""


def validates_whole_images(trained: Trained) -> bool:
    """Return whether validation sees each image as `predict` does."""
    return augmentation.for_validation(trained.cfg) == Augmentation()
