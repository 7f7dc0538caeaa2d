"""Bringing what an earlier release stored up to date, as it is read.

No other file knows that there were earlier formats. Each function leaves what is already up to
date as it is.

| Format | Release | What the next one added                                                     |
|--------|---------|-----------------------------------------------------------------------------|
| 1      | 0.1     | The settings in `_AS_IT_WAS`, the metric `overall`, and more of the record  |
| 2      | 0.2     | Plug-ins, the images that a run has seen, and splitting by content          |
| 3      | 0.3     | Images' looks, labels' checksums, splitting by class, aligning timm's layers|
"""

import json
import math
from base64 import b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from unite.settings.schema import FREE, RESULT, RUN_SECTION, SCHEMA, has, setting_of

FORMAT_VERSION = 4

Values = Mapping[str, Any]

# The main metric of each task of format 1, with its baseline and its power in `overall`.
_FIRST_HEADLINES = {"mIoU": (50.0, 1), "mean": (20.0, -1), "depth_rmse": (0.5, -1)}
_ADDED_IN_FORMAT_3: dict[str, Any] = {"plugins": {}, "images": {"trained": "", "held_out": ""}}
_ADDED_WITH_RASTERS: dict[str, Any] = {"image_sizes": None, "features": []}
_FIRST_BACKBONES = ("VGG16V1", "R18V", "R50V", "R101V", "DINOv2", "Mini")


def _was_trained_unshifted(values: Values) -> bool:
    """Return whether MODEL.FIT_INPUT corrects this model. Other models have learned the shift."""
    sides, stride = values["TRAIN.OUTPUT_SIZE"], values["MODEL.OUTPUT_STRIDE"]
    name = values["MTL.BACKBONE_TYPE"]
    fitting = all(s > 0 and s % stride == 1 for s in sides)
    return name.startswith("DINOv2") or (fitting and name != "VGG16V1")


# For a run that is older than one of these settings, the value that describes how it trained.
_AS_IT_WAS: dict[str, Callable[[Values], Any]] = {
    "MODEL.PADDING": lambda _: "zeros",
    "MODEL.FIT_INPUT": _was_trained_unshifted,
    "MODEL.ALIGN_LAYERS": lambda values: not values["MTL.BACKBONE_TYPE"].startswith("timm:"),
    "LOSS.GAPS": lambda _: 0.0,
    "LABELS.JOIN": lambda _: False,
    "TRAIN.REFRESH_BN": lambda _: False,
    "TRAIN.SPLIT_BY_CONTENT": lambda _: False,
    "TRAIN.SPLIT_BY_CLASS": lambda _: False,
}


def upgrade_settings(stored: Values) -> dict[str, Any]:
    """Return a run's flat settings, with each newer setting set to match how that run trained."""
    values = {key: setting.default for key, setting in SCHEMA.items()} | dict(stored)
    return values | {key: was(values) for key, was in _AS_IT_WAS.items() if key not in stored}


def settings_to_keep(config: Values, now: Values) -> dict[str, Any]:
    """Return the settings that a resumed run keeps, though defaults or recipes have moved since.

    Args:
        config: The run's config.yaml, with dotted keys.
        now: The settings that its experiment resolves to today, with dotted keys.
    """
    is_earlier = config.get(f"{RUN_SECTION}.format", 1) < FORMAT_VERSION
    return {
        key: value
        for key, value in upgrade_settings(config).items()
        if (is_earlier or key not in config) and setting_of(key) and now.get(key) != value
        if has(key, RESULT) or not has(key, FREE)
    }


def settings_to_compare_with(config: Values, now: Values) -> dict[str, Any]:
    """Return the settings that keep a comparison's new runs like its first run, `config`."""
    stored = upgrade_settings(config)
    return {key: stored[key] for key in _AS_IT_WAS if stored[key] != now[key]}


def upgrade_checkpoint(record: dict[str, Any], weights: dict[str, Any]) -> None:
    """Bring a checkpoint's record and its network's state dict up to date, in place."""
    if record["format_version"] < 2:
        for scores in (record["metrics"], *record["history"]):
            if ratios := _ratios_to_the_baselines(scores):
                scores.setdefault("overall", 100 * geometric_mean(ratios))
    if record["format_version"] < 3:
        if not record["settings"]["MTL"]["BACKBONE_TYPE"].startswith(_FIRST_BACKBONES):
            for key in [key for key in weights if key.endswith(".trunk._extra_state")]:
                del weights[key]
        record["run"].setdefault("accumulation", None)
        record.update({key: record.get(key) for key in ("focal_length", "normal_axes")})
        record.update(_ADDED_IN_FORMAT_3)
    if record["format_version"] < 4:
        record.pop("checksums", None)
        record["training_set"] = record["training_set"].partition(",")[0]
        settings, digests = record["settings"]["TRAIN"], record["images"]["trained"]
        record["images"] = _as_inventories(record["images"], settings.get("START_FROM"))
        n_tiled = len(digests) // 16 if settings.get("TILES") else 0  # the other count is of tiles
        record["images"]["n_training"] = n_tiled or int(record["training_set"].split()[0])
        record["validation_labels"] = {}
    record.setdefault("versions", {})
    record.setdefault("fields_of_view", [])
    record.setdefault("brightness", [])
    record.update(_ADDED_WITH_RASTERS | record)
    record["format_version"] = FORMAT_VERSION


def is_as_recorded(recorded: int | str | None, now: int | str) -> bool:
    """Return whether a fact of a run is unchanged, as far as its upgraded record can tell.

    Before format 3 a record has no `accumulation`, and before format 4 its `training_set` is only
    the count with which today's begins.
    """
    return now.startswith(str(recorded)) if isinstance(now, str) else recorded in (None, now)


def counts_the_same_images(record: Values, validation_set: str) -> bool:
    """Return whether a record from before format 4 was scored on as many images as these.

    Its digest is of the images' names, and cannot be compared with today's.
    """
    is_earlier = not record["validation_labels"] and "," not in record["training_set"]
    return is_earlier and record["validation_set"].split()[:1] == validation_set.split()[:1]


def _as_inventories(images: Values, began_elsewhere: bool) -> dict[str, Any]:
    """Convert format 3's lists of digests in hex to rows that have no look and no stem."""

    def inventory(text: str) -> dict[str, Any]:
        rows = (bytes.fromhex(text[at : at + 16]) + bytes(36) for at in range(0, len(text), 16))
        return {"rows": b64encode(b"".join(rows)).decode(), "labels": {}}

    # The digests of a run that began from another include that one's.
    parts = {"training": "", "earlier": "", "validation": images["held_out"]}
    parts["earlier" if began_elsewhere else "training"] = images["trained"]
    return {part: inventory(text) for part, text in parts.items()}


def upgrade_metadata(metadata: Values) -> dict[str, Any]:
    """Return an exported file's metadata, with the entries that came later."""
    upgraded: dict[str, Any] = {"window": None, "features_at": None, "fields_of_view": []}
    upgraded |= {"measures": {}} | _ADDED_IN_FORMAT_3 | _ADDED_WITH_RASTERS | dict(metadata)
    if "trained" in upgraded["images"]:
        upgraded["images"] = _as_inventories(upgraded["images"], began_elsewhere=False)
    return upgraded


def upgrade_identity(identity: Values) -> dict[str, Any]:
    """Return what must stay the same in a begun search, as far as it can still be compared."""
    upgraded = dict(identity)
    if "the range of SEED" not in upgraded:
        upgraded.setdefault("SEED", -1)
    if isinstance(upgraded.get("the data"), list):
        upgraded["the number of images"] = int(upgraded.pop("the data")[0].split()[0])
    return upgraded


def settings_of_a_begun_search(identity: Values) -> dict[str, Any]:
    """Return the settings by which a search goes on with its hold-out, its loss and its trunk."""
    earlier: dict[str, Any] = {"TRAIN.SPLIT_BY_CLASS": False, "LOSS.GAPS": 0.0}
    earlier["LABELS.JOIN"] = False
    trunks = identity.get("MTL.BACKBONE_TYPE") or identity.get("the range of MTL.BACKBONE_TYPE", "")
    if "timm:" in trunks:
        earlier["MODEL.ALIGN_LAYERS"] = False
    kept = {
        key: value
        for key, value in earlier.items()
        if not (identity.get(key) or f"the range of {key}" in identity)
    }
    if identity.get("TRAIN.SPLIT_BY_CONTENT"):
        return kept
    return kept | {
        "TRAIN.SPLIT_BY_CONTENT": False,
        "TRAIN.HOLDOUT": identity.get("TRAIN.HOLDOUT", 0),
    }


def _ratios_to_the_baselines(scores: Values) -> list[float]:
    return [
        max(scores[name] / baseline, 1e-6) ** power
        for name, (baseline, power) in _FIRST_HEADLINES.items()
        if math.isfinite(scores.get(name, math.nan))
    ]


def predictions_without_origin(folder: Path) -> set[str]:
    """Return the unchanged files that release 0.2 predicted into a folder, by its list of sizes."""
    with suppress(OSError, ValueError, TypeError):
        sizes = dict(json.loads((folder / ".unite-predictions.json").read_bytes()))
        present = (file for file in sizes if (folder / file).is_file())
        return {file for file in present if (folder / file).stat().st_size == sizes[file]}
    return set()
