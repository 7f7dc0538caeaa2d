"""Every setting, declared once. docs/settings.md's tables are written from this.

A setting that names an entry of a table, such as a backbone, is plain text here. Resolving
checks those names, since the tables need torch and plug-ins add to them.
"""

from collections.abc import Sequence
from enum import Flag, auto
from typing import Any, NamedTuple

from unite.settings import conditions as need
from unite.settings.values import (
    MIN_SIDE,
    Parser,
    camera,
    colour,
    integer,
    list_of,
    number,
    of_option,
    one_of,
    pairs_of,
    patches,
    side,
    stride,
    switch,
    text,
    unit,
)
from unite.utils import parts

RUN_SECTION = "RUN"  # what a run's config.yaml holds besides settings
OPTIMISERS, SCHEDULES = ("SGD", "AdamW"), ("OneCycle", "Poly", "Cosine", "Step")
MOMENTUM_SWING = 0.05  # of OneCycle


class Trait(Flag):
    FREE = auto()  # it may change on resume
    RESULT = auto()  # but then the run no longer belongs in a comparison
    FIXED = auto()  # it describes the trained network, so it cannot change after training
    TRAINING = auto()  # nothing but training reads it
    SCORING = auto()  # runs compare only where it agrees
    PLACE = auto()  # it says where the data is
    FOLDER = auto()  # a path, which starts from where it was written
    PER_TASK = auto()  # a list with an entry a task. Left empty, it follows from the tasks
    ENCODING = auto()  # how files hold their labels, for the layouts that leave that open


FREE, RESULT, FIXED, TRAINING, SCORING, PLACE, FOLDER, PER_TASK, ENCODING = Trait


class Setting(NamedTuple):
    default: Any
    parser: Parser
    meaning: str
    traits: Trait = Trait(0)
    needs: Sequence[need.Condition] = ()  # without which it has no effect


# fmt: off
SECTIONS = {
    "Data": {
        "DATASET_NAME": Setting("nyud", text,
            "Or `cityscapes`, `pascal_context`, `taskonomy`, `folder`, `rooms`: see "
            "[data](data.md)", SCORING),
        "DATASET_DIR": Setting("", text,
            "The data set's folder", FOLDER | PLACE | FREE, needs=[need.FILES]),
        "SKIP_BAD_FRAMES": Setting(False, switch,
            "[Skip and count](data.md#bad-frames) frames with a missing or damaged file. True for "
            "`taskonomy`", FREE, needs=[need.FILES]),
        "CAMERA": Setting("", camera,
            "A [camera's file](sensors.md#cameras), or `[fx, fy, cx, cy]`: for normals from depth, "
            "and for point clouds", FOLDER | FREE),
        "CLASS_NAMES": Setting([], list_of(text),
            "The classes of the task `seg`, for a `folder` with no `class_names.txt`. A "
            "checkpoint keeps its own, and refuses data that states others"),
        "IGNORE_LABEL": Setting(255, integer(),
            "The value of unlabelled pixels in masks. With over 255 classes, 255 stands for "
            "65535", ENCODING),
        "LABELS.FORMAT": Setting("auto", text,
            "Which [export](exports.md) a `folder` is, where two fit: `masks`, `coco`, `labelme`, "
            "`yolo`, `voc`, `roboflow` or `cityscapes`", PLACE, needs=[need.OWN_DATA]),
        "LABELS.UNCOVERED": Setting("background", one_of(("background", "void")),
            "What the pixels are that no shape of an export covers. `void` leaves them unlabelled, "
            "for scribbles", needs=[need.OWN_DATA]),
        "LABELS.ORIENTATION": Setting("auto", one_of(("auto", "upright", "stored")),
            "How the labels of a photo with an EXIF rotation lie: `upright` or `stored`. `auto` is "
            "the first, with a warning", needs=[need.OWN_DATA]),
        "LABELS.SPREAD_POINTS": Setting(True, switch,
            "In training, a [point](points.md#how-points-train) labels the surface around it, by "
            "the frame's normals and depth", TRAINING, needs=[need.OWN_DATA]),
        "LABELS.OFFSET": Setting(0, integer(0, below=2**16),
            "The value of the first class. Smaller values are unlabelled", ENCODING),
        "LABELS.VALUE_MAP": Setting([], pairs_of(integer()),
            "Values to renumber, as `{255: 1}` or `[[255, 1]]`; -1 is unlabelled. It goes "
            "before `IGNORE_LABEL` and the offset", ENCODING),
        "LABELS.COLORS": Setting([], list_of(colour),
            "For masks in colours: `[red, green, blue]` or `'#rrggbb'` entries. A colour's "
            "position is its value", ENCODING),
        "LABELS.DEPTH_UNIT": Setting(0.0, unit,
            "`m`, `cm`, `mm`, or a step in metres such as `1/256`. 0 reads floats as metres and "
            "integers as millimetres", ENCODING),
        "LABELS.DEPTH_RANGE": Setting([0.0, 0.0], list_of(number(0), 2),
            "The nearest and the farthest valid depth, in metres. 0 is no limit. For `cityscapes`, "
            "`[0, 100]`"),
        "LABELS.NORMAL_X_CHANNEL": Setting(0, integer(0, below=3),
            "The channel that mirroring negates", FIXED),
        "TASKONOMY.SPLIT_FILE": Setting("", text,
            "The CSV file of buildings, from `DATASET_DIR`; without it, the only one there",
            PLACE | FREE, needs=[need.value("DATASET_NAME", "taskonomy")]),
        "TASKONOMY.EVALUATE_ON": Setting("val", one_of(("val", "test")),
            "Or `test`", needs=[need.value("DATASET_NAME", "taskonomy")]),
        "NORMAL_PROTOCOL": Setting("geometric", text,
            "Or `nddr`: see [metrics](metrics.md#two-protocols-for-normals)", FIXED),
        "INPUT_SHORT_SIDE": Setting(0, side(own=0),
            "The network sees every image resized to this shorter side, in training and "
            "inference. Scores and predictions stay at the image's own size. 0 does not resize"),
        "INPUT_STRETCH": Setting(False, switch,
            "[Stretch](sensors.md#thermal-and-other-16-bit-images) each image to its own range of "
            "values. True for a `folder` of 16-bit images that use little of theirs", SCORING),
        "ROOMS.N_TRAIN": Setting(512, integer(1),
            "Training scenes", needs=[need.value("DATASET_NAME", "rooms")]),
        "ROOMS.N_VAL": Setting(64, integer(1),
            "Validation scenes", needs=[need.value("DATASET_NAME", "rooms")]),
        "ROOMS.SIZE": Setting([97, 129], list_of(integer(MIN_SIDE), 2),
            "Their height and width", needs=[need.value("DATASET_NAME", "rooms")]),
        "TRAIN.OUTPUT_SIZE": Setting([321, 321], list_of(side(own=-1), 2),
            "The crop's height and width, after `INPUT_SHORT_SIDE`; -1 is [the image's "
            "own](data.md#frames-of-any-shape)", TRAINING),
        "TRAIN.TILES": Setting(False, switch,
            "Cut every image into [tiles](data.md#large-images) of that size, which an epoch all "
            "sees", TRAINING),
        "TRAIN.RANDOM_SCALE": Setting(True, switch, "Scale by a random factor", TRAINING),
        "TRAIN.SCALE_RANGE": Setting([0.5, 1.5], list_of(number(0.01), 2),
            "That factor's range", needs=[need.SCALING]),
        "TRAIN.RANDOM_MIRROR": Setting(True, switch, "Mirror half the time", TRAINING),
        "TRAIN.RANDOM_CROP": Setting(True, switch,
            "Place the crop at random, not in the centre", TRAINING),
        "TRAIN.RANDOM_JITTER": Setting(False, switch,
            "Jitter hue and saturation by 0.05", TRAINING),
        "TRAIN.VIEWS": Setting(0, integer(0),
            "Give each image this many [fixed views](frozen.md#views), which it takes in turn. "
            "0 draws a fresh one every epoch", TRAINING),
        "TRAIN.HOLDOUT": Setting(0.0, number(0, below=1),
            "A fixed share of the training set that is not trained on and replaces the "
            "validation set", SCORING),
        "TEST.OUTPUT_SIZE": Setting([-1, -1], list_of(side(own=-1), 2),
            "A crop of each validation image, in its own pixels. `INPUT_SHORT_SIDE` then "
            "applies to the crop", SCORING),
        "TEST.RANDOM_SCALE": Setting(False, switch,
            "As in training, but the same at every validation", SCORING),
        "TEST.RANDOM_MIRROR": Setting(False, switch, "Likewise", SCORING),
        "TEST.RANDOM_CROP": Setting(False, switch, "Likewise", SCORING, needs=[need.TEST_CROP]),
        "TEST.RANDOM_JITTER": Setting(False, switch, "Likewise", SCORING),
        "TEST.LIMIT": Setting(0, integer(0),
            "Validate on the first N images; 0 means all", SCORING),
    },
    "Inference": {
        "INFERENCE.WINDOW": Setting([640, 1024], list_of(side(own=-1), 2),
            "The most that the network sees at once, after `INPUT_SHORT_SIDE`. A larger image "
            "is covered by sliding windows. -1 is no limit", SCORING),
        "INFERENCE.OVERLAP": Setting(0.25, number(0, below=0.9),
            "The least share by which windows overlap. They are blended linearly",
            SCORING, needs=[need.WINDOWS]),
        "INFERENCE.MIRROR": Setting(False, switch,
            "Average with the mirrored image's outputs, the normal's x negated", SCORING),
        "INFERENCE.SCALES": Setting([1.0], list_of(number(0.1, below=8)),
            "Average the outputs at these scales, each depth multiplied by its scale", SCORING),
    },
    "Tasks and model": {
        "MTL.TASKS": Setting(["seg", "normal"], list_of(text),
            "Any of `seg`, `normal`, `depth` and `edge`, or [names of your own](tasks.md), in "
            "any order. `auto` is those of the first three that the data has labels for", FIXED),
        "MTL.N_OUTPUT_PER_TASK": Setting([], list_of(integer(1)),
            "Follows from the data set, and is checked against it", PER_TASK | FIXED),
        "MTL.LOSS_FACTORS": Setting([], list_of(number(0)),
            "If left out, 20 for normals and 1 for the rest. The published 20 suits the `nddr` "
            "protocol; the recipes choose their own", PER_TASK),
        "MTL.WEIGHTING": Setting("fixed", text,
            "Or `uncertainty`, `dwa`, `geometric`: see [balancing](metrics.md#balancing)",
            TRAINING),
        "LOSS.CLASS_BALANCE": Setting(0.0, number(0, below=2),
            "In [training](metrics.md#losses), weigh a class by its share of the image to minus "
            "this power", TRAINING),
        "LOSS.DICE": Setting(0.0, number(0),
            "In training, add so many times a segmentation's [Dice loss](metrics.md#losses)",
            TRAINING),
        "LOSS.NORMAL": Setting("cosine", text,
            "Or `chord`, which is nearly the angle itself", TRAINING),
        "LOSS.STRIDE": Setting(1, integer(1),
            "Train on about every n-th row and column of the labels, which is faster", TRAINING),
        "MTL.BACKBONE_TYPE": Setting("VGG16V1", text,
            "Or `R18`, `R50` or `R101`, followed by `V1`, `V3` or `V3P`; `DINOv2S`, `DINOv2B` "
            "or `DINOv2L`, followed by `Reg` for those with registers; `Mini`; `timm:NAME` for "
            "[a timm model](model.md#any-timm-model); or a plug-in's trunk", FIXED),
        "MODEL.HEAD": Setting("", text,
            "The head of every task, in place of the backbone's: `large-fov`, `deeplab-v3`, "
            "`deeplab-v3-plus`, `pyramid`, or a plug-in's", FIXED),
        "PLUGINS": Setting([], list_of(text),
            "Python files, or modules, that add [parts of your own](extending.md)", FREE),
        "MTL.WEIGHT_PER_TASK": Setting([], list_of(text),
            "[Starting weights](model.md#starting-weights): one entry a task, or one for all. "
            "If left out, `imagenet`, or DINOv2's own", PER_TASK | TRAINING | FREE | RESULT),
        "TRAIN.START_FROM": Setting("", text,
            "An [earlier run](model.md#from-an-earlier-run) to start from, as `--from` gives it",
            FOLDER | TRAINING | FREE | RESULT),
        "MTL.WEIGHT_DIR": Setting("", text,
            "Where else to look for those", FOLDER | TRAINING | FREE, needs=[need.WEIGHT_FILES]),
        "MODEL.FUSION": Setting("unite", text,
            "Or `nddr`, `cross-stitch`, `shared`, `none`: see [the "
            "alternatives](model.md#the-alternatives)", FIXED, needs=[need.TASKS]),
        "MODEL.SHARED_STAGES": Setting(0, integer(-1),
            "So many first stages of the trunk are [one for all tasks](frozen.md). -1 is all",
            FIXED, needs=[need.SHARING]),
        "MODEL.FROZEN_STAGES": Setting(0, integer(-1),
            "So many are shared and do not train. -1 is all", FIXED),
        "MODEL.LORA_RANK": Setting(0, integer(0, below=257),
            "A transformer's other stages train only [updates of this "
            "rank](frozen.md#low-rank-updates). 0 trains their own weights",
            FIXED, needs=[need.TRANSFORMER, need.TRAINED_TRUNK]),
        "MODEL.N_ADAPTERS": Setting(0, integer(0),
            "With all stages shared or frozen, each task has adapters on so many last stages, "
            "from 2. 0 is all", FIXED, needs=[need.ADAPTERS]),
        "MODEL.ADAPTER_WIDTH": Setting(128, integer(1),
            "Their channels", FIXED, needs=[need.ADAPTERS]),
        "MODEL.PADDING": Setting("replicate", one_of(("replicate", "zeros")),
            "The padding of the adapters and the pyramid head. With `zeros`, predictions fray at "
            "an edge where the labels had a border", FIXED, needs=[need.OWN_CONVS]),
        "MODEL.OUTPUT_STRIDE": Setting(8, stride,
            "The stride of the trunk's last stage, 8 or 16. A transformer or a ConvNeXt keeps its "
            "own", FIXED, needs=[need.DILATED]),
        "MODEL.FIT_INPUT": Setting(True, switch,
            "Resize the input by a few pixels, so that [outputs are not shifted](model.md). False "
            "is as published", FIXED, needs=[need.DILATED]),
        "MODEL.N_PATCHES": Setting([4, 4, 4, 4, 4], list_of(patches),
            "For each stage of the trunk, `n` or `[rows, columns]`. Only the fused stages' "
            "entries count", FIXED, needs=[need.FUSION, need.ATTENTION]),
        "MODEL.SIMILARITY": Setting("additive", text,
            "Or `scaled-dot`, `bilinear`", FIXED, needs=[need.FUSION, need.ATTENTION]),
        "MODEL.RECONSTRUCT_SRC": Setting("unpool", text,
            "Or `raw`",
            FIXED, needs=[need.FUSION, need.ATTENTION, need.other_than("MODEL.SIMILARITY",
            "scaled-dot")]),
        "MODEL.CONTEXT_FROM": Setting("own", text,
            "Or `other`, for ordinary cross-attention", FIXED, needs=[need.FUSION, need.ATTENTION]),
        "MODEL.INIT_METHOD": Setting("constant", text,
            "Or `xavier`, `kaiming`", FIXED, needs=[need.FUSION]),
        "MODEL.INIT_WEIGHTS": Setting([0.9, 0.1], list_of(number()),
            "For `constant`",
            FIXED, needs=[need.FUSION, need.value("MODEL.INIT_METHOD", "constant")]),
        "MODEL.SHORTCUT": Setting(True, switch,
            "Each head reads all its task's fused maps", FIXED, needs=[need.FUSION]),
        "MODEL.BN_BEFORE_ACTIVATION": Setting(False, switch,
            "Norm before ReLU in fusion layers and the shortcut",
            FIXED, needs=[need.FUSION, need.value("MODEL.RESIDUAL", False)]),
        "MODEL.RESIDUAL": Setting(False, switch,
            "Fusion layers start as the identity. The norm then always comes last",
            FIXED, needs=[need.FUSION]),
    },
    "Optimiser": {
        "OPTIMIZER": Setting("SGD", one_of(OPTIMISERS),
            "Or `AdamW`, which wants far lower rates for adapters, fusion layers and heads: set "
            "the factors near 1", TRAINING),
        "BASE_LR": Setting(1e-3, number(0), "What the factors multiply", TRAINING),
        "BASE_FACTOR": Setting(1.0, number(0),
            "Trunks (`lr_trunk`)", TRAINING, needs=[need.TRAINED_TRUNK]),
        "ADAPTER_FACTOR": Setting(50.0, number(0),
            "Adapters (`lr_adapter`)", TRAINING, needs=[need.ADAPTERS]),
        "UNITES_FACTOR": Setting(100.0, number(0),
            "Fusion layers and the shortcut (`lr_fusion`)", TRAINING, needs=[need.FUSION]),
        "HEAD_FACTOR": Setting(50.0, number(0),
            "The LargeFOV head, except FC8 (`lr_head`)", TRAINING, needs=[need.LARGE_FOV]),
        "FC8_W_FACTOR": Setting(10.0, number(0),
            "Its output conv's weight (`lr_fc8_weight`)", TRAINING, needs=[need.LARGE_FOV]),
        "FC8_B_FACTOR": Setting(20.0, number(0),
            "And bias (`lr_fc8_bias`)", TRAINING, needs=[need.LARGE_FOV]),
        "CLASSIFIER_FACTOR": Setting(50.0, number(0),
            "The V3, V3+ and pyramid heads (`lr_classifier`)", TRAINING, needs=[need.OTHER_HEAD]),
        "WEIGHTING_FACTOR": Setting(10.0, number(0),
            "The `uncertainty` weighting's variances (`lr_weighting`), which do not decay",
            TRAINING, needs=[need.value("MTL.WEIGHTING", "uncertainty")]),
        "MAX_GRAD_NORM": Setting(0.0, number(0),
            "Clip the whole gradient to this norm; 0 does not clip", TRAINING),
        "MOMENTUM": Setting(0.9, number(0, below=1), "For AdamW, β₁", TRAINING),
        "WEIGHT_DECAY": Setting(2.5e-4, number(0), "Decoupled for AdamW", TRAINING),
        "DECAY_NORMS_AND_BIASES": Setting(True, switch,
            "False exempts them from weight decay",
            TRAINING, needs=[need.other_than("WEIGHT_DECAY", 0)]),
        "SCHEDULER": Setting("OneCycle", one_of(SCHEDULES),
            "Or `Poly`, `Cosine`, `Step` (a tenth at each quarter)", TRAINING),
        "CYCLE_MOMENTUM": Setting(True, switch,
            "OneCycle moves the momentum between `MOMENTUM` ± 0.05",
            TRAINING, needs=[need.value("SCHEDULER", "OneCycle")]),
        "N_WARMUP_UNITS": Setting(0, integer(0),
            "Updates of linear warm-up before `Poly`, `Cosine` or `Step`. OneCycle has its own, "
            "the first 30%", TRAINING, needs=[need.other_than("SCHEDULER", "OneCycle")]),
        "POLY_POWER": Setting(0.9, number(0),
            "The power of `Poly`'s decay", TRAINING, needs=[need.value("SCHEDULER", "Poly")]),
        "TRAIN.PATIENCE": Setting(0, integer(0),
            "[Stop](commands.md#stopping-early) after so many validations in a row with no better "
            "`searcher.metric`. 0 never does", TRAINING | FREE | RESULT),
        "TRAIN.SYNC_BN": Setting(False, switch,
            "Batch norms take their statistics over all slots. Several CPU slots refuse it",
            TRAINING | FREE, needs=[need.value("TRAIN.FREEZE_BN", False)]),
        "TRAIN.FREEZE_BN": Setting(False, switch,
            "Every batch norm keeps its stored statistics in training; scale and shift still "
            "learn", TRAINING),
        "TRAIN.REFRESH_BN": Setting(True, switch,
            "In the first 200 steps, when batch norms' statistics lag, measure them afresh on the "
            "last 8 batches before each validation",
            TRAINING | FREE | RESULT, needs=[need.value("TRAIN.FREEZE_BN", False)]),
        "TRAIN.DROPOUT": Setting(True, switch,
            "False turns the heads' dropout off", TRAINING, needs=[need.DROPOUT]),
    },
    "Speed": {
        "CACHE.ENABLED": Setting(False, switch,
            "While training, keep the frozen stages' features [on "
            "disk](frozen.md#the-feature-cache)", TRAINING | FREE),
        "CACHE.DIR": Setting("", text,
            "The cache's folder. Without it, `unite/features` in the user's cache folder",
            FOLDER | TRAINING | FREE, needs=[need.value("CACHE.ENABLED", True)]),
        "CACHE.LIMIT_GB": Setting(50.0, number(0),
            "The most that it holds, for all runs together",
            TRAINING | FREE, needs=[need.value("CACHE.ENABLED", True)]),
        "SPEED.PRECISION": Setting("auto", text,
            "`bfloat16` on a GPU from Ampere on, `float16` with loss scaling on an older one, and "
            "`SPEED.CPU` on a CPU. Or `float32`. Weights, losses and metrics always are that",
            FREE | RESULT),
        "SPEED.CPU": Setting("float32", text,
            "`auto` takes [what this CPU is fastest at](speed.md#a-cpus-arithmetic). `bfloat16` "
            "and `int8` force a choice; `int8` is faster on any CPU with AVX2", FREE | RESULT),
        "SPEED.MEMORY_FORMAT": Setting("auto", text,
            "`channels_last`, except `channels_first` to train in float32 on a CPU", FREE),
        "SPEED.COMPILE": Setting(False, switch,
            "Train through `torch.compile`, as one graph. Validation is not compiled",
            TRAINING | FREE),
        "SPEED.RECOMPUTE": Setting(False, switch,
            "Activation checkpointing: keep only what passes between stages, and compute the "
            "rest again", TRAINING | FREE),
    },
}
# fmt: on
SCHEMA = {key: setting for section in SECTIONS.values() for key, setting in section.items()}

# The options that every task has, under TASKS.NAME. Its kind adds more.
TASK_SETTINGS = {
    "KIND": Setting(
        "", text, "The kind of task, if the task's name is not that of its kind", FIXED
    ),
    "LOSS": Setting("", text, "The training loss, in place of the one of its kind", TRAINING),
    "LOSS_FACTOR": Setting(None, number(0), "Overrides the task's entry of `MTL.LOSS_FACTORS`"),
    "BASELINE": Setting(
        None, number(1e-6), "Its headline score in a baseline, for [`overall`](metrics.md#overall)"
    ),
}
_TRAITS_OF_OPTIONS = {parts.LOSS: TRAINING, parts.CALLBACK: TRAINING | FREE}  # all others are FIXED


def setting_of(key: str) -> Setting | None:
    """Return the declaration of a dotted key, which may be an option of a task or of a part."""
    match key.split("."):
        case ["TASKS", _, name] if name in TASK_SETTINGS:
            return TASK_SETTINGS[name]
        case ["TASKS", _, name] if option := parts.TASK_OPTIONS.get(name):
            declared = Setting(option.default, of_option(option), option.meaning)
            return SCHEMA.get(option.overrides, declared)
        case ["OPTIONS", part_name, name] if part := parts.PARTS.get(part_name):
            traits = _TRAITS_OF_OPTIONS.get(part.role, FIXED)
            for option in part.options:
                if option.name == name:
                    return Setting(option.default, of_option(option), option.meaning, traits)
    return SCHEMA.get(key)


def has(key: str, trait: Trait) -> bool:
    return bool((setting := setting_of(key)) and trait & setting.traits)
