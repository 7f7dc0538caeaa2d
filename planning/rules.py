"""The rules that choose a run's settings from its data's measures. docs/plan.md states them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any

from unite.planning.measure import Measures
from unite.planning.objects import ObjectSizes

BATCH_SIZE = 8

_PATCH = 14  # DINOv2's. A square's side is a multiple of it, so that the trunk need not resize it
_USUAL_SIDE = 336  # the shorter side at which the pyramid head was tuned
_MOST_VIEW_SIDE = 504  # attention's cost grows with the square of a view's area
_MOST_SCALE = 7.0  # which INFERENCE.SCALES allows
_MOST_ASPECT = 1.8  # of an image that the trunk sees whole
_WANTED_WIDTH = 6  # pixels across the thinnest class
_UPRIGHT = 0.25
_WANTED_VIEWS = 240  # of all images together, where each has few
_MANY_CLASSES, _FEW_THIN = 10, 0.1  # a count, and a share of the classes
_MATCHED = "Each class's predicted area is matched to its labelled one."
_MIRRORED = "Each prediction is averaged with that of the mirror image."
_STEPS, _STEPS_FOR_SCENES, _EPOCHS = 800, 1000, 6
_CROP, _CROP_FOR_SCENES = 140, 224

# For objects. Lengths are in the network's pixels.
_LEAST_DIAMETER, _MOST_DIAMETER = 32, 96  # of the median object
_LEAST_SMALL_DIAMETER = 10  # below which shrinking does not take the small objects
_LEAST_ZOOM, _MOST_ZOOM = 0.1, 2
_SAME_ZOOM = 1.1  # images are not resized by less than this factor
_ONE_FRAMING = 0.75  # the least `growth` at which all images are resized to one shorter side
_SCALE_JITTER = 1.25
_ENLARGEMENT = 1.2  # of predicted images over training's
_LEAST_SCALE, _SHRUNK_DIAMETER = 0.55, 52  # views of large objects shrink more, to show small ones
_OBJECT_VIEW_SIDE, _OBJECT_WINDOW = 336, 504
_OBJECT_VIEWS, _MOST_OBJECT_VIEWS = 800, 24  # of all images together, and of each
_LEAST_OBJECT_CROP, _MOST_OBJECT_CROP, _CROP_DIAMETERS = 140, 196, 3.2
_OBJECT_STEPS = 1600


@dataclass
class Draft:
    """A plan as it is being made: its settings, and in words each choice with its reason."""

    stated: Mapping[str, Any]  # the user's own settings, which no rule changes
    base: str = "experiments/configs/dinov2.yaml"  # the file of settings that it starts from
    chosen: dict[str, Any] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)  # by topic
    steps: int = 0
    n_workers: int = 0
    inherited: Collection[str] = ()  # the keys of `stated` that come from an earlier run

    def choose(self, topic: str, reason: str, settings: Mapping[str, Any]) -> None:
        self.chosen |= settings
        if keys := [key for key in settings if key in self.stated]:
            who = "the earlier run has" if set(keys) <= set(self.inherited) else "you set"
            reason = f"{reason} But {who}" if len(keys) < len(settings) else who.capitalize()
            reason += f" {' and '.join(f'{key}={self.stated[key]}' for key in keys)}."
        self.reasons[topic] = reason

    @property
    def settings(self) -> dict[str, Any]:
        return self.chosen | dict(self.stated)


def draft_plan(
    data: Measures, stated: Mapping[str, Any], on_gpu: bool, inherited: Collection[str] = ()
) -> Draft:
    """Apply the rules. The settings in `stated` stay as they are, and later rules follow them."""
    draft = Draft(stated, inherited=inherited)
    has_bands = data.bands or stated.get("INPUT_BANDS")
    if data.geometry or (data.has_only_points and not data.objects):
        _plan_for_surfaces(draft, data)
    elif _needs_recognition(data) and not has_bands:
        _plan_for_recognition(draft, data)
    elif data.objects:
        _plan_for_objects(draft, data, data.objects, on_gpu)
    else:
        _plan_for_masks(draft, data, on_gpu)
    if has_bands:
        numbers = ", ".join(map(str, data.bands))
        reason = f"RGB, and the bands that every image has beyond it: {numbers}."
        draft.choose("Inputs", reason, {"INPUT_BANDS": list(data.bands)})
    if draft.settings.get("INPUT_BANDS") and draft.settings["MODEL.HEAD"] != "detail":
        draft.choose("Head", "The detail head, which reads those inputs.", {"MODEL.HEAD": "detail"})
    if on_gpu:
        _fine_tune(draft)
    return draft


def _choose_pyramid(draft: Draft, cause: str) -> None:
    """Choose the network that was tuned on NYUv2's rooms."""
    draft.choose("Head", f"The pyramid head, on whole images. {cause}.", {"MODEL.HEAD": "pyramid"})
    draft.choose(
        "Trunk",
        "DINOv2-base, frozen, since this head relies on the trunk's features alone.",
        {"MTL.BACKBONE_TYPE": "DINOv2B"},
    )
    draft.choose(
        "Resolution",
        f"A shorter side of {_USUAL_SIDE} pixels, at which this head was tuned.",
        {"INPUT_SHORT_SIDE": _USUAL_SIDE, "TRAIN.OUTPUT_SIZE": [-1, -1]},
    )
    draft.chosen["TRAIN.MATCH_AREAS"] = True
    draft.choose("Views", "Each image as it is, and mirrored.", {"TRAIN.VIEWS": 2})


def _plan_for_surfaces(draft: Draft, data: Measures) -> None:
    cause = (
        f"{' and '.join(data.geometry).capitalize()} labels need the whole scene"
        if data.geometry
        else "Points do not say where edges are"
    )
    _choose_pyramid(draft, cause)
    if data.has_only_points and not data.geometry:
        draft.steps = 300
        draft.reasons["Length"] = "300 steps, since a longer run learns the points by heart."
    else:
        _choose_length(draft, data.n_training, least_steps=500, epochs=20)


def _needs_recognition(data: Measures) -> bool:
    """Return whether the masks have many classes, of which hardly any is too thin for a patch."""
    n_thin = sum(_USUAL_SIDE * width < _PATCH / 2 for width, _ in data.class_widths)
    is_compact = max(data.size) <= _MOST_ASPECT * min(data.size)
    n_classes = len(data.class_widths)
    return is_compact and n_classes >= _MANY_CLASSES and n_thin <= _FEW_THIN * n_classes


def _plan_for_recognition(draft: Draft, data: Measures) -> None:
    """Spend the time on a larger trunk, since telling the classes apart is what is hard."""
    _choose_pyramid(draft, f"The {len(data.class_widths)} measured classes are many, and wide")
    draft.choose(
        "Loss",
        "Cross-entropy plus Dice, with some weight for the small classes. " + _MATCHED,
        {"LOSS.DICE": 0.5, "LOSS.CLASS_BALANCE": 0.125},
    )
    draft.chosen |= {"BASE_LR": 0.0067, "WEIGHT_DECAY": 0.01}
    if data.n_training > _WANTED_VIEWS:
        draft.choose("Views", "Each image as it is, since there are many.", {"TRAIN.VIEWS": 1})
    draft.choose("Prediction", _MIRRORED, {"INFERENCE.MIRROR": True})
    _choose_length(draft, data.n_training, least_steps=500, epochs=10)


def _choose_detail(draft: Draft, data: Measures) -> None:
    """Choose the network that follows edges, and the classes' loss."""
    draft.base = "experiments/configs/detail.yaml"
    draft.choose(
        "Head",
        "The detail head, which follows the masks' edges at the image's own resolution.",
        {"MODEL.HEAD": "detail"},
    )
    draft.choose(
        "Trunk",
        "DINOv2-small, frozen, so that its features are computed once for each view.",
        {"MTL.BACKBONE_TYPE": "DINOv2S"},
    )
    if data.has_classes:
        draft.choose(
            "Loss",
            "Cross-entropy plus Dice, with no class weights, which would make rare classes too "
            "large. " + _MATCHED,
            {"LOSS.DICE": 1, "LOSS.CLASS_BALANCE": 0},
        )


def _choose_turns(draft: Draft, is_upright: bool) -> None:
    if is_upright:
        reason = "Mirrors but no turns, since the classes differ between the top and the bottom."
    else:
        reason = "Mirrors and quarter turns, since the classes do not depend on which way is up."
    draft.choose("Augmentation", reason, {"TRAIN.RANDOM_TURN": not is_upright})
    if not is_upright:  # a scene may be enlarged already, and is slow enough
        draft.choose("Prediction", _MIRRORED, {"INFERENCE.MIRROR": True})


def _plan_for_masks(draft: Draft, data: Measures, on_gpu: bool) -> None:
    is_upright = data.uprightness > _UPRIGHT
    _choose_detail(draft, data)
    _choose_resolution(draft, data, is_upright)
    _choose_turns(draft, is_upright)
    parts = _choose_views(draft, data)
    if not on_gpu and draft.settings.get("MODEL.FROZEN_STAGES", -1) == -1:
        crop = _CROP_FOR_SCENES if is_upright else _CROP
        draft.choose(
            "Crops",
            f"The head trains on crops of {crop} pixels"
            + (", since a scene needs context." if is_upright else ", which keeps steps short."),
            {"TRAIN.HEAD_CROP": crop},
        )
    _choose_length(
        draft, data.n_training * parts, _STEPS_FOR_SCENES if is_upright else _STEPS, _EPOCHS
    )


def _side_for_classes(data: Measures, is_upright: bool) -> int:
    """Return the shorter side at which the network should see a typical image's classes."""
    shorter = min(data.size)
    # Enlarging adds no detail, but the trunk then recognises a scene's small objects better.
    most = max(shorter, min(1.4 * shorter, _MOST_VIEW_SIDE) if is_upright else 0, 224)
    width, _ = min(data.class_widths, default=(math.inf, ""))
    return round(min(max(_WANTED_WIDTH / width, _MOST_VIEW_SIDE), most))


def _choose_resolution(draft: Draft, data: Measures, is_upright: bool) -> None:
    shorter, side = min(data.size), _side_for_classes(data, is_upright)
    width, thinnest = min(data.class_widths, default=(math.inf, ""))
    reason = f"A shorter side of {side} pixels, where a typical image has {shorter}."
    if thinnest:
        reason += f" The thinnest class, {thinnest!r}, is then {side * width:.1f} pixels wide."
    is_tiled_as_it_is = side == shorter > _MOST_VIEW_SIDE
    draft.choose("Resolution", reason, {"INPUT_SHORT_SIDE": 0 if is_tiled_as_it_is else side})


def _choose_views(draft: Draft, data: Measures) -> int:
    """Choose what the trunk sees at once. Return how many such views it takes to cover an image."""
    shorter = draft.settings["INPUT_SHORT_SIDE"] or min(data.size)
    longer = shorter * max(data.size) / min(data.size)
    is_small = shorter <= _MOST_VIEW_SIDE and longer <= _MOST_ASPECT * _MOST_VIEW_SIDE
    turns = draft.settings["TRAIN.RANDOM_TURN"]
    side = _in_patches(min(shorter, _MOST_VIEW_SIDE))
    is_whole = is_small and not turns  # only a square stays the same size when it is turned
    parts = 1 if is_whole else max(round(shorter * longer / side**2), 1)
    each = min(max(round(_WANTED_VIEWS / data.n_training / 2) * 2, 2), 8) if turns else 2
    views = max(each, 2 * parts)
    settings: dict[str, Any] = {"TRAIN.OUTPUT_SIZE": [-1, -1] if is_whole else [side, side]}
    reason = f"Each view is {'a whole image' if is_whole else f'a random square of {side} pixels'}."
    if not is_small:
        settings["INFERENCE.WINDOW"] = [side, side]
        reason += " Images are predicted in windows of that size."
    draft.choose("Tiles", reason, settings)
    draft.choose(
        "Views",
        f"{views} fixed views of each of the {data.n_training} images, with cached features.",
        {"TRAIN.VIEWS": views},
    )
    return parts


def _plan_for_objects(draft: Draft, data: Measures, objects: ObjectSizes, on_gpu: bool) -> None:
    """Let the objects' diameters decide, but give classes no less than they would get alone."""
    is_upright = data.uprightness > _UPRIGHT
    _choose_detail(draft, data)
    enlargement = _enlargement(data, draft.stated)
    zoom = _choose_zoom(draft, data, objects, is_upright, enlargement) / enlargement
    diameter = zoom * objects.median
    _choose_turns(draft, is_upright)
    # With INPUT_SHORT_SIDE=0, the range of scales is what resizes the training images.
    middle = 1 / enlargement if draft.settings["INPUT_SHORT_SIDE"] else zoom
    _choose_object_augmentation(draft, data, diameter, middle)

    if data.has_classes and draft.settings["INPUT_SHORT_SIDE"]:
        parts = _choose_views(draft, data)
    else:
        parts = _choose_object_tiles(draft, data, zoom, zoom * objects.large)
    views = max(min(round(_OBJECT_VIEWS / data.n_training / 2) * 2, _MOST_OBJECT_VIEWS), 2 * parts)
    draft.choose(
        "Views",
        f"{views} fixed views of each of the {data.n_training} images, with cached features.",
        {"TRAIN.VIEWS": views},
    )
    if not on_gpu and draft.settings.get("MODEL.FROZEN_STAGES", -1) == -1:
        least = _CROP_FOR_SCENES if is_upright else _LEAST_OBJECT_CROP
        wanted = max(min(_CROP_DIAMETERS * diameter, _MOST_OBJECT_CROP), least, diameter)
        sides = (side for side in draft.settings["TRAIN.OUTPUT_SIZE"] if side > 0)
        crop = _in_patches(min([wanted, *sides]))
        reason = f"The head trains on crops of {crop} pixels, or {crop / diameter:.1f} diameters."
        draft.choose("Crops", reason, {"TRAIN.HEAD_CROP": crop})
        reason = "Muon, with which the head learns more in the same steps."
        draft.choose("Optimiser", reason, {"OPTIMIZER": "Muon"})
    _choose_length(draft, data.n_training * parts, _OBJECT_STEPS, _EPOCHS)


def _enlargement(data: Measures, stated: Mapping[str, Any]) -> float:
    """Return how many times as large as in training the images are predicted."""
    if data.has_classes:  # whose areas are matched in training's views
        return 1.0
    follows_range = "TRAIN.SCALE_RANGE" in stated and "INFERENCE.SCALES" not in stated
    return 1.0 if follows_range or stated.get("TRAIN.RANDOM_SCALE") is False else _ENLARGEMENT


def _choose_object_augmentation(
    draft: Draft, data: Measures, diameter: float, middle: float
) -> None:
    """Add copies of objects, and scales around `middle`, at which the median has `diameter`."""
    smallest = min(max(_SHRUNK_DIAMETER / diameter, _LEAST_SCALE), 1 / _SCALE_JITTER)
    scales = [round(middle * smallest, 3), round(middle * _SCALE_JITTER, 3)]
    settings = {"TRAIN.RANDOM_SCALE": True, "TRAIN.SCALE_RANGE": scales}
    reason = draft.reasons["Augmentation"]
    if not settings.keys() & draft.stated.keys():
        reason += f" Views are resized by {smallest:.2g} to {_SCALE_JITTER}."
    # Copies are mirrored, and would change the classes' areas that are matched.
    if not data.has_classes and draft.stated.get("TRAIN.RANDOM_MIRROR", True):
        reason += " Half of the views get copies of their objects, so that more objects touch."
        settings["TRAIN.RANDOM_PASTE"] = True
    draft.choose("Augmentation", reason, settings)


def _choose_object_tiles(draft: Draft, data: Measures, zoom: float, large: float) -> int:
    """Choose squares that hold a `large` object. Return how many it takes to cover an image."""
    height, width = (zoom * side for side in data.size)
    wanted = _MOST_VIEW_SIDE if data.has_classes else max(_OBJECT_VIEW_SIDE, 2 * large)
    side = _in_patches(min(wanted, _MOST_VIEW_SIDE, height, width))
    draft.choose(
        "Tiles",
        f"Each view is a random square of {side} pixels, and images are predicted in windows of "
        f"{_OBJECT_WINDOW}.",
        {"TRAIN.OUTPUT_SIZE": [side, side], "INFERENCE.WINDOW": [_OBJECT_WINDOW] * 2},
    )
    return max(round(height * width / side**2), 1)


def _in_patches(length: float) -> int:
    """Round a length down to whole patches, of which there are at least three."""
    return _PATCH * max(round(length) // _PATCH, 3)


def _zoom_for_objects(objects: ObjectSizes) -> float:
    """Return the factor that brings the median object into the range that flows work best in."""
    zoom = min(max(objects.median, _LEAST_DIAMETER), _MOST_DIAMETER) / objects.median
    zoom = max(zoom, min(_LEAST_SMALL_DIAMETER / objects.small, 1))
    zoom = min(max(zoom, _LEAST_ZOOM), _MOST_ZOOM)
    return 1.0 if 1 / _SAME_ZOOM < zoom < _SAME_ZOOM else zoom


def _choose_zoom(
    draft: Draft, data: Measures, objects: ObjectSizes, is_upright: bool, enlargement: float
) -> float:
    """Choose the resolution for objects. Return the factor by which it resizes a typical image."""
    shorter, stated = min(data.size), draft.stated
    zoom = _zoom_for_objects(objects)
    if data.has_classes:
        zoom = max(zoom, _side_for_classes(data, is_upright) / shorter)
    if objects.growth is None:  # so the two ways agree on these images
        by_factor = zoom == 1 and (shorter > _MOST_VIEW_SIDE or not data.has_classes)
    else:
        by_factor = objects.growth < _ONE_FRAMING
    zoom *= enlargement
    side = stated.get(
        "INPUT_SHORT_SIDE", 0 if by_factor else max(round(zoom * shorter), 3 * _PATCH)
    )
    settings: dict[str, Any] = {"INPUT_SHORT_SIDE": side}
    if side:
        zoom = side / shorter
        reason = f"A shorter side of {side} pixels, where a typical image has {shorter}."
    else:
        zoom = _stated_zoom(stated) or min(round(zoom, 2), _MOST_SCALE)
        reason = (
            "Every image keeps its size" if zoom == 1 else f"Every image is resized by {zoom:g}"
        )
        has_one_scale = by_factor and objects.growth is not None
        reason += ", since larger images have no larger objects." if has_one_scale else "."
        if zoom != 1:
            settings["INFERENCE.SCALES"] = [zoom]
    reason += f" The median object is then {zoom * objects.median:.0f} pixels across."
    if enlargement != 1:
        reason += (
            f" In training it is {zoom * objects.median / enlargement:.0f}, since fewer small "
            "objects are lost if they are predicted larger than they were learned."
        )
    draft.choose("Resolution", reason, settings)
    return zoom


def _stated_zoom(stated: Mapping[str, Any]) -> float | None:
    """Return the factor that the user's settings imply, so that training and prediction agree."""
    if stated.get("TRAIN.RANDOM_SCALE") is False:
        return 1.0
    if scales := stated.get("INFERENCE.SCALES") or stated.get("TRAIN.SCALE_RANGE"):
        return max(round(geometric_mean(scales), 2), _LEAST_ZOOM)
    return 1.0 if "INPUT_SHORT_SIDE" in stated else None


def _choose_length(draft: Draft, n_tiles: int, least_steps: int, epochs: int) -> None:
    draft.steps = max(least_steps, math.ceil(epochs * n_tiles / BATCH_SIZE))
    reason = "the least for this head" if draft.steps == least_steps else f"{epochs} passes"
    draft.reasons["Length"] = f"{draft.steps} steps of {BATCH_SIZE} views, which is {reason}."


def _fine_tune(draft: Draft) -> None:
    """Change the plan for a GPU, as experiments/nyud/dinov2_gpu.yaml changes the CPU's recipe."""
    draft.n_workers = 4
    scales = draft.chosen.get("TRAIN.SCALE_RANGE", [0.8, 1.5])  # which objects have already
    draft.choose(
        "Trunk",
        "DINOv2-base, fine-tuned by low-rank updates, since there is a GPU.",
        {
            "MTL.BACKBONE_TYPE": "DINOv2B",
            "MODEL.SHARED_STAGES": -1,
            "MODEL.FROZEN_STAGES": 1,
            "MODEL.LORA_RANK": 16,
            "BASE_LR": 1e-3,
            "BASE_FACTOR": 0.3,
            "MAX_GRAD_NORM": 1,
        },
    )
    draft.choose(
        "Views",
        "A new view at every step, with a random scale, brightness and contrast, and no cache.",
        {
            "TRAIN.VIEWS": 0,
            "CACHE.ENABLED": False,
            "TRAIN.RANDOM_SCALE": True,
            "TRAIN.SCALE_RANGE": scales,
            "TRAIN.AUGMENT": ["brightness", "contrast"],
        },
    )
