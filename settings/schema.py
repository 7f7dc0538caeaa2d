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
    band,
    camera,
    colour,
    input_scale,
    integer,
    list_of,
    number,
    of_option,
    one_of,
    pairs_of,
    patches,
    pixel_size,
    side,
    stride,
    switch,
    text,
    unit,
)
from unite.utils import parts

RUN_SECTION = "RUN"  # the section of a run's config.yaml that holds no settings
OPTIMISERS, SCHEDULES = ("SGD", "AdamW", "Muon"), ("OneCycle", "Poly", "Cosine", "Step")
MOMENTUM_SWING = 0.05  # how far OneCycle moves the momentum up and down


class Trait(Flag):
    """The properties of a setting that decide when it may change and how it is handled."""

    FREE = auto()  # the setting may change on resume
    RESULT = auto()  # it is FREE, but a run in which it changed no longer belongs in a comparison
    FIXED = auto()  # it describes the trained network, so it cannot change after training
    TRAINING = auto()  # only training reads it
    SCORING = auto()  # two runs' scores can be compared only if it is the same in both
    PLACE = auto()  # it says where the data is
    FOLDER = auto()  # it is a path, relative to the folder of the layer that gives it
    PER_TASK = auto()  # it is a list with one entry for each task. If empty, the tasks decide
    ENCODING = auto()  # it says how files hold their labels, for the layouts that leave that open


FREE, RESULT, FIXED, TRAINING, SCORING, PLACE, FOLDER, PER_TASK, ENCODING = Trait


class Setting(NamedTuple):
    """The declaration of one setting. `meaning` is its description in docs/settings.md."""

    default: Any
    parser: Parser
    meaning: str
    traits: Trait = Trait(0)
    needs: Sequence[need.Condition] = ()  # the setting has no effect unless all of these hold


# fmt: off
SECTIONS = {
    "Data": {
        "DATASET_NAME": Setting("nyud", text,
            "The [data set](data.md): `folder` for your own data, or `nyud`, `cityscapes`, "
            "`pascal_context`, `taskonomy` or `rooms`", SCORING),
        "DATASET_DIR": Setting("", text,
            "The folder that holds the data set", FOLDER | PLACE | FREE, needs=[need.FILES]),
        "SKIP_BAD_FRAMES": Setting(False, switch,
            "Whether to [skip and count](data.md#bad-frames) frames with a missing or damaged "
            "file. For `taskonomy` the default is true", FREE, needs=[need.FILES]),
        "CAMERA": Setting("", camera,
            "The camera's intrinsics, for true sizes, point clouds and normals from depth: a "
            "[camera's file](sensors.md#cameras), or `[fx, fy, cx, cy]`", FOLDER | FREE),
        "CLASS_NAMES": Setting([], list_of(text),
            "The class names of the task `seg`, for a `folder` with no `class_names.txt`. A "
            "checkpoint keeps its class names, and refuses data that states different ones"),
        "IGNORE_LABEL": Setting(255, integer(),
            "The value of unlabelled pixels in masks. With over 255 classes, 255 stands for 65535",
            ENCODING),
        "LABELS.FORMAT": Setting("auto", text,
            "The main [label format](formats.md) of a `folder`: "
            "`masks`, `coco`, `yolo`, `scenes` and so on. `auto` detects it", PLACE,
            needs=[need.OWN_DATA]),
        "LABELS.JOIN": Setting(True, switch,
            "Whether labels in [other formats and folders](formats.md#several-formats-at-once) "
            "join those of the main format", needs=[need.OWN_DATA]),
        "LABELS.UNCOVERED": Setting("background", one_of(("background", "void")),
            "The label of pixels that no drawn shape covers: `background`, or `void` to "
            "leave them unlabelled, as for scribbles", needs=[need.OWN_DATA]),
        "LABELS.ORIENTATION": Setting("auto", one_of(("auto", "upright", "stored")),
            "The orientation of the labels of a photo with an EXIF rotation: `upright`, or "
            "`stored` as the photo's pixels are. `auto` is `upright`, with a warning",
            needs=[need.OWN_DATA]),
        "LABELS.ATTRIBUTE": Setting("", text,
            "The attribute that holds the class of [shapes on a map](formats.md#labels-on-a-map). "
            "If left out, it is one with a usual name, such as `class`", needs=[need.OWN_DATA]),
        "LABELS.LINE_WIDTH": Setting(0.0, number(0),
            "The width of lines on a map in metres, or in pixels for an image with no CRS. 0 takes "
            "their attribute `width`, or else 10 pixels", needs=[need.OWN_DATA]),
        "BLOCKS.SIDE": Setting(0, side(original_size=0),
            "The side in pixels of the [blocks](formats.md#blocks) that scenes are cut into. If "
            "left out, the data decides. With 0, images with masks in plain folders stay whole",
            needs=[need.OWN_DATA]),
        "BLOCKS.PIXEL_SIZE": Setting(0.0, number(0),
            "The size on the ground of a block's pixels, in metres. If left out, it is the median "
            "of the training scenes'", needs=[need.OWN_DATA]),
        "LABELS.SPREAD_POINTS": Setting(True, switch,
            "Whether, in training, a [point](points.md#how-points-train) labels the surface "
            "around it, found from the frame's normals and depth", TRAINING, needs=[need.OWN_DATA]),
        "LABELS.OFFSET": Setting(0, integer(0, below=2**16),
            "The value of the first class in masks. Pixels with smaller values are unlabelled",
            ENCODING),
        "LABELS.VALUE_MAP": Setting([], pairs_of(integer()),
            "The mask values to renumber, as `{255: 1}` or `[[255, 1]]`; -1 means unlabelled. It "
            "applies before `IGNORE_LABEL` and `LABELS.OFFSET`", ENCODING),
        "LABELS.COLORS": Setting([], list_of(colour),
            "The colours of masks that are in colour, as `[red, green, blue]` or `'#rrggbb'` "
            "entries. A colour's position in the list is its mask value", ENCODING),
        "LABELS.DEPTH_UNIT": Setting(0.0, unit,
            "The unit of the depth files: `m`, `cm`, `mm`, or a step in metres such as `1/256`. 0 "
            "reads floats as metres and integers as millimetres", ENCODING),
        "LABELS.DEPTH_RANGE": Setting([0.0, 0.0], list_of(number(0), 2),
            "The nearest and the farthest valid depth, in metres. 0 is no limit. For `cityscapes` "
            "the default is `[0, 100]`"),
        "LABELS.NORMAL_X_CHANNEL": Setting(0, integer(0, below=3),
            "The channel of the normal labels that holds x, which mirroring negates: 0, 1 or 2",
            FIXED),
        "TASKONOMY.SPLIT_FILE": Setting("", text,
            "The CSV file that splits Taskonomy's buildings, relative to `DATASET_DIR`. If left "
            "out, the only CSV file there",
            PLACE | FREE, needs=[need.value("DATASET_NAME", "taskonomy")]),
        "TASKONOMY.EVALUATE_ON": Setting("val", one_of(("val", "test")),
            "The Taskonomy split to validate on: `val` or `test`",
            needs=[need.value("DATASET_NAME", "taskonomy")]),
        "NORMAL_PROTOCOL": Setting("geometric", text,
            "The [protocol](metrics.md#two-protocols-for-normals) for reading and scoring "
            "normals: `geometric` for true angles, or `nddr` to compare with the papers' tables",
            FIXED),
        "INPUT_SHORT_SIDE": Setting(0, side(original_size=0),
            "The shorter side that every image is resized to for the network, in training and "
            "inference. Scores and predictions stay at the image's original size. 0 does not "
            "resize"),
        "INPUT_STRETCH": Setting(False, switch,
            "Whether to [stretch](sensors.md#thermal-and-other-16-bit-images) each image's "
            "contrast to its range of values. The default is true for a `folder` of 16-bit images "
            "that use little of the 16-bit range", SCORING),
        "INPUT_BANDS": Setting([], list_of(band),
            "The [inputs beyond RGB](sensors.md#more-inputs-than-rgb) that the detail head reads: "
            "`depth` for a sensor's depth, and numbers from 4 for a TIFF's further bands", FIXED),
        "ROOMS.N_TRAIN": Setting(512, integer(1),
            "The number of training scenes in the `rooms` data set",
            needs=[need.value("DATASET_NAME", "rooms")]),
        "ROOMS.N_VAL": Setting(64, integer(1),
            "The number of validation scenes in the `rooms` data set",
            needs=[need.value("DATASET_NAME", "rooms")]),
        "ROOMS.SIZE": Setting([97, 129], list_of(integer(MIN_SIDE), 2),
            "The height and width of the images in the `rooms` data set",
            needs=[need.value("DATASET_NAME", "rooms")]),
        "TRAIN.OUTPUT_SIZE": Setting([321, 321], list_of(side(original_size=-1), 2),
            "The height and width of the training crop, taken after the resize to "
            "`INPUT_SHORT_SIDE`. -1 keeps [the image's size](data.md#frames-of-any-shape)",
            TRAINING),
        "TRAIN.TILES": Setting(False, switch,
            "Whether to cut every training image into [tiles](data.md#large-images) of "
            "`TRAIN.OUTPUT_SIZE`. An epoch then sees every tile", TRAINING),
        "TRAIN.HEAD_CROP": Setting(0, side(original_size=0),
            "The side in pixels of a [random crop](frozen.md#crops-for-the-head) of each view and "
            "of its frozen features, on which the rest of the network trains. 0 does not crop",
            TRAINING),
        "TRAIN.RANDOM_SCALE": Setting(True, switch,
            "Whether to scale each training image by a random factor from `TRAIN.SCALE_RANGE`",
            TRAINING),
        "TRAIN.SCALE_RANGE": Setting([0.5, 1.5], list_of(number(0.01), 2),
            "The smallest and the largest factor of random scaling", needs=[need.SCALING]),
        "TRAIN.RANDOM_MIRROR": Setting(True, switch,
            "Whether to mirror training images half of the time", TRAINING),
        "TRAIN.RANDOM_TURN": Setting(False, switch,
            "Whether to [turn](data.md#augmentation) training images by random quarter turns. "
            "With `TRAIN.RANDOM_MIRROR`, that includes vertical flips", TRAINING),
        "TRAIN.RANDOM_PASTE": Setting(False, switch,
            "Whether half of the training views get [copies of objects](data.md#augmentation), "
            "so that more objects touch", TRAINING),
        "TRAIN.RANDOM_CROP": Setting(True, switch,
            "Whether to place the training crop at random. False places it in the centre",
            TRAINING),
        "TRAIN.RANDOM_JITTER": Setting(False, switch,
            "Whether to jitter the hue and saturation of training images by 0.05", TRAINING),
        "TRAIN.AUGMENT": Setting([], list_of(text),
            "The [changes to the pixels](data.md#augmentation) of training images, each made half "
            "of the time: any of `brightness`, `contrast`, `blur` and `noise`, and a plug-in's "
            "transforms", TRAINING),
        "TRAIN.MATCH_AREAS": Setting(False, switch,
            "Whether each validation and checkpoint shifts the classes' logits, so that their "
            "[predicted areas](plan.md#areas) in the training images equal the labelled ones",
            TRAINING),
        "TRAIN.VIEWS": Setting(0, integer(0),
            "The number of [fixed views](frozen.md#views) (draws of the augmentation) that each "
            "training image takes in turn. 0 draws a new view every epoch", TRAINING),
        "TRAIN.HOLDOUT": Setting(0.0, number(0, below=1),
            "The share of the training set that is not trained on and replaces the validation "
            "set. It is the same images in every run. With 0, 15% are held out only if the data "
            "has no validation split", SCORING),
        "TRAIN.SPLIT_BY_CONTENT": Setting(True, switch,
            "Whether [near-copies](data.md#what-is-scored) stay on one side of a hold-out, and "
            "validation images out of training. False goes by the files' names alone",
            needs=[need.OWN_DATA]),
        "TRAIN.SPLIT_BY_CLASS": Setting(True, switch,
            "Whether a hold-out [leaves each class its training images](data.md#what-is-scored), "
            "and a gap beside a clip's held-out frames. It needs `TRAIN.SPLIT_BY_CONTENT`",
            needs=[need.OWN_DATA]),
        "TEST.OUTPUT_SIZE": Setting([-1, -1], list_of(side(original_size=-1), 2),
            "The height and width of a crop of each validation image, in the image's original "
            "pixels. `INPUT_SHORT_SIDE` then applies to the crop. -1 does not crop", SCORING),
        "TEST.RANDOM_SCALE": Setting(False, switch,
            "Whether to scale each validation image by a random factor from `TRAIN.SCALE_RANGE`, "
            "the same at every validation", SCORING),
        "TEST.RANDOM_MIRROR": Setting(False, switch,
            "Whether to mirror a random half of the validation images, the same at every "
            "validation", SCORING),
        "TEST.RANDOM_CROP": Setting(False, switch,
            "Whether to place each validation image's crop at random, the same at every "
            "validation", SCORING, needs=[need.TEST_CROP]),
        "TEST.RANDOM_JITTER": Setting(False, switch,
            "Whether to jitter the hue and saturation of validation images, the same at every "
            "validation", SCORING),
        "TEST.LIMIT": Setting(0, integer(0),
            "The number of images to validate on, from the start of the validation set. 0 means "
            "all", SCORING),
    },
    "Inference": {
        "INPUT_SCALE": Setting("auto", input_scale,
            "How `predict` and `evaluate` read an image: `photo` shrinks it to the training "
            "images' size, a number resizes it by that factor in place of `INPUT_SHORT_SIDE`, and "
            "`auto` [decides for each image](commands.md#photo-or-raster)", FREE),
        "PIXEL_SIZE": Setting("", pixel_size,
            "The true size of an image's pixel with its unit, such as `0.5mm`, for [the tables of "
            "measures](units.md#units). It changes no prediction, and holds only for the "
            "command that it is given to", FREE),
        "INFERENCE.WINDOW": Setting([640, 1024], list_of(side(original_size=-1), 2),
            "The largest height and width that the network sees at once, after the resize to "
            "`INPUT_SHORT_SIDE`. A larger image is covered by sliding windows. -1 is no limit",
            SCORING),
        "INFERENCE.OVERLAP": Setting(0.25, number(0, below=0.9),
            "The least share by which sliding windows overlap. Their outputs are blended linearly",
            SCORING, needs=[need.WINDOWS]),
        "INFERENCE.MIRROR": Setting(False, switch,
            "Whether to average the outputs with those of the mirrored image, whose normals' x is "
            "negated", SCORING),
        "INFERENCE.SCALES": Setting([1.0], list_of(number(0.1, below=8)),
            "The image scales whose outputs are averaged. Each depth is first multiplied by its "
            "scale", SCORING),
    },
    "Tasks and model": {
        "MTL.TASKS": Setting(["seg", "normal"], list_of(text),
            "The tasks to learn, in any order: any of `seg`, `instances`, `normal`, `depth` and "
            "`edge`, or [names of your own](tasks.md). `auto` takes those of `seg`, `normal` and "
            "`depth` that the data has labels for, or else `instances`", FIXED),
        "MTL.N_OUTPUT_PER_TASK": Setting([], list_of(integer(1)),
            "The number of output channels of each task. If left out, it follows from the data "
            "set; otherwise it is checked against the data set", PER_TASK | FIXED),
        "MTL.LOSS_FACTORS": Setting([], list_of(number(0)),
            "The factor of each task's loss. If left out, 20 for normals and 1 for the other "
            "tasks. The published 20 suits the `nddr` protocol; the recipes set their own factors",
            PER_TASK),
        "MTL.WEIGHTING": Setting("fixed", text,
            "The method that [balances](balancing.md) the tasks. By their losses: "
            "`fixed`, `uncertainty`, `dwa` or `geometric`. By their gradients: `pcgrad`, `cagrad`, "
            "`mgda`, `nash-mtl`, `upgrad`, `dualproj`, `imtl-g` or `aligned-mtl`. Or a plug-in's",
            TRAINING, needs=[need.SOMETHING_TO_BALANCE]),
        "MTL.CAGRAD_C": Setting(0.4, number(0),
            "The radius c within which `cagrad` may leave the mean gradient, as a share of that "
            "gradient's length",
            TRAINING, needs=[need.value("MTL.WEIGHTING", "cagrad"), need.SHARED_PARAMETERS]),
        "TRAIN.COSINES_EVERY": Setting(0, integer(0),
            "The number of steps between two measurements of the [cosines between the tasks' "
            "gradients](balancing.md#is-there-a-conflict). 0 measures none",
            TRAINING | FREE, needs=[need.SHARED_PARAMETERS]),
        "LOSS.ACROSS_TASKS": Setting([], list_of(text),
            "The plug-ins' [losses across tasks](extending.md#a-loss-across-tasks) that are added "
            "to the tasks' total. A run with one task leaves them out",
            TRAINING, needs=[need.TASKS]),
        "LOSS.CLASS_BALANCE": Setting(0.0, number(0, below=2),
            "The power p that favours rare classes in [the training loss](metrics.md#losses): a "
            "class is weighted by its share of the image to the power -p. 0 weights all classes "
            "equally", TRAINING),
        "LOSS.DICE": Setting(0.0, number(0),
            "The weight of a [Dice loss](metrics.md#losses) that is added to each segmentation's "
            "training loss. 0 adds none", TRAINING),
        "LOSS.NORMAL": Setting("cosine", text,
            "The training loss for normals: `cosine`, or `chord`, which is nearly the angle "
            "itself", TRAINING),
        "LOSS.STRIDE": Setting(1, integer(1),
            "The spacing of the label pixels in the training loss: n uses about every n-th row "
            "and column, which is faster. 1 uses all pixels", TRAINING),
        "LOSS.GAPS": Setting(0.5, number(0),
            "The weight with which unlabelled pixels of depth and normals learn from [the labels "
            "near them](sensors.md#gaps-in-depth)", TRAINING),
        "MTL.BACKBONE_TYPE": Setting("VGG16V1", text,
            "The backbone, which is a trunk with its usual head: `VGG16V1`; `R18`, `R50` or "
            "`R101`, followed by `V1`, `V3` or `V3P`; `DINOv2S`, `DINOv2B` or `DINOv2L`, followed "
            "by `Reg` for those with registers; `Mini`; `timm:NAME` for [a timm "
            "model](backbones.md#any-timm-model); or a plug-in's trunk", FIXED),
        "MODEL.HEAD": Setting("", text,
            "The head of every task: `large-fov`, `deeplab-v3`, `deeplab-v3-plus`, `pyramid`, "
            "[`detail`](backbones.md#heads), or a plug-in's head. If left out, the "
            "backbone's usual head, or with `INPUT_BANDS` the detail head", FIXED),
        "PLUGINS": Setting([], list_of(text),
            "The Python files or modules to import, which add [parts of your own](extending.md)",
            FREE),
        "MTL.WEIGHT_PER_TASK": Setting([], list_of(text),
            "The [starting weights](backbones.md#starting-weights): one entry for each task, or "
            "one for all. If left out, `imagenet`, or for DINOv2 its pretrained weights",
            PER_TASK | TRAINING | FREE | RESULT),
        "TRAIN.START_FROM": Setting("", text,
            "An [earlier run](backbones.md#from-an-earlier-run) whose weights training starts "
            "from: its folder, `trial:NUMBER` or `checkpoint:UUID`. `--from` sets it",
            FOLDER | TRAINING | FREE | RESULT),
        "MTL.WEIGHT_DIR": Setting("", text,
            "A further folder in which to look for the files that `MTL.WEIGHT_PER_TASK` names",
            FOLDER | TRAINING | FREE, needs=[need.WEIGHT_FILES]),
        "MODEL.FUSION": Setting("unite", text,
            "The way [the tasks' branches are joined](model.md#the-alternatives): `unite`, "
            "`nddr`, `cross-stitch`, `shared` or `none`", FIXED, needs=[need.TASKS]),
        "MODEL.SHARED_STAGES": Setting(0, integer(-1),
            "The number of the trunk's first stages that [all tasks share](frozen.md). -1 means "
            "all stages", FIXED, needs=[need.SHARING]),
        "MODEL.FROZEN_STAGES": Setting(0, integer(-1),
            "The number of the trunk's first stages that all tasks share and that do not train. "
            "-1 means all stages", FIXED),
        "MODEL.LORA_RANK": Setting(0, integer(0, below=257),
            "The rank of the [low-rank updates](frozen.md#low-rank-updates) that a transformer's "
            "unfrozen stages train in place of their weights. 0 trains the weights themselves",
            FIXED, needs=[need.TRANSFORMER, need.TRAINED_TRUNK]),
        "MODEL.N_ADAPTERS": Setting(0, integer(0),
            "The number of last stages on which each task has an adapter, when all stages are "
            "shared or frozen: 2 or more, or 0 for all stages", FIXED, needs=[need.ADAPTERS]),
        "MODEL.ADAPTER_WIDTH": Setting(128, integer(1),
            "The number of channels of each adapter", FIXED, needs=[need.ADAPTERS]),
        "MODEL.PADDING": Setting("replicate", one_of(("replicate", "zeros")),
            "The padding of the adapters, the pyramid head and the detail head's context: "
            "`replicate` or `zeros`. With `zeros`, predictions are poor at an image's edge where "
            "the labels had a border",
            FIXED, needs=[need.OWN_CONVS]),
        "MODEL.OUTPUT_STRIDE": Setting(8, stride,
            "The stride of the trunk's last stage: 8 or 16. A transformer or a ConvNeXt ignores "
            "it", FIXED, needs=[need.DILATED]),
        "MODEL.FIT_INPUT": Setting(True, switch,
            "Whether to resize the input by a few pixels, so that [outputs are not "
            "shifted](backbones.md#deeplab). The published code does not",
            FIXED, needs=[need.DILATED]),
        "MODEL.ALIGN_LAYERS": Setting(True, switch,
            "Whether to correct the layers of a [timm model](backbones.md#any-timm-model) that "
            "would shift the image. With false, the trunk computes exactly what timm does",
            FIXED, needs=[need.FITTED_TIMM]),
        "MODEL.N_PATCHES": Setting([4, 4, 4, 4, 4], list_of(patches),
            "The grid of patches of the UNITE layer at each stage of the trunk: `n` for n × n, or "
            "`[rows, columns]`. Only the fused stages' entries count",
            FIXED, needs=[need.FUSION, need.ATTENTION]),
        "MODEL.SIMILARITY": Setting("additive", text,
            "The UNITE layer's similarity between patches: `additive`, `scaled-dot` or `bilinear`",
            FIXED, needs=[need.FUSION, need.ATTENTION]),
        "MODEL.RECONSTRUCT_SRC": Setting("unpool", text,
            "The values that the UNITE layer builds its context from: `unpool` for each patch's "
            "mean, or `raw` for its pixels", FIXED,
            needs=[need.FUSION, need.ATTENTION, need.other_than("MODEL.SIMILARITY", "scaled-dot")]),
        "MODEL.CONTEXT_FROM": Setting("own", text,
            "The task whose features make up a task's context in the UNITE layer: `own`, or "
            "`other` for ordinary cross-attention", FIXED, needs=[need.FUSION, need.ATTENTION]),
        "MODEL.INIT_METHOD": Setting("constant", text,
            "The initialisation of the fusion layers' mixing weights: `constant`, `xavier` or "
            "`kaiming`", FIXED, needs=[need.FUSION]),
        "MODEL.INIT_WEIGHTS": Setting([0.9, 0.1], list_of(number()),
            "The starting mixing weights when `MODEL.INIT_METHOD` is `constant`: `[the task "
            "itself, the other tasks together]`, or one weight for each task",
            FIXED, needs=[need.FUSION, need.value("MODEL.INIT_METHOD", "constant")]),
        "MODEL.SHORTCUT": Setting(True, switch,
            "Whether each head reads its task's fused maps from all stages, and not only the last",
            FIXED, needs=[need.FUSION]),
        "MODEL.BN_BEFORE_ACTIVATION": Setting(False, switch,
            "Whether the norm comes before the ReLU in the fusion layers and the shortcut",
            FIXED, needs=[need.FUSION, need.value("MODEL.RESIDUAL", False)]),
        "MODEL.RESIDUAL": Setting(False, switch,
            "Whether fusion layers add to their input, and so start as the identity. Their norm "
            "then always comes last. True for a timm model or a plug-in's trunk",
            FIXED, needs=[need.FUSION]),
    },
    "Optimiser": {
        "SEED": Setting(-1, integer(-1, below=2**32),
            "The random seed, which means the same here and on a cluster. With -1, it is "
            "`reproducibility.experiment_seed` here, and a master draws one for each trial",
            TRAINING),
        "OPTIMIZER": Setting("SGD", one_of(OPTIMISERS),
            "The optimiser: `SGD`, `AdamW`, or `Muon`, which orthogonalises the hidden matrices' "
            "updates. AdamW and Muon need far lower rates than SGD for adapters, fusion "
            "layers and heads, so set their learning-rate factors near 1", TRAINING),
        "BASE_LR": Setting(1e-3, number(0),
            "The base learning rate. Each parameter group's peak rate is this times the group's "
            "[factor](#optimiser)", TRAINING),
        "BASE_FACTOR": Setting(1.0, number(0),
            "The learning-rate factor of the trunks (`lr_trunk`)",
            TRAINING, needs=[need.TRAINED_TRUNK]),
        "ADAPTER_FACTOR": Setting(50.0, number(0),
            "The learning-rate factor of the adapters (`lr_adapter`)",
            TRAINING, needs=[need.ADAPTERS]),
        "UNITES_FACTOR": Setting(100.0, number(0),
            "The learning-rate factor of the fusion layers and the shortcut (`lr_fusion`)",
            TRAINING, needs=[need.FUSION]),
        "HEAD_FACTOR": Setting(50.0, number(0),
            "The learning-rate factor of the LargeFOV head, except its output conv FC8 "
            "(`lr_head`)", TRAINING, needs=[need.LARGE_FOV]),
        "FC8_W_FACTOR": Setting(10.0, number(0),
            "The learning-rate factor of the weight of FC8, the LargeFOV head's output conv "
            "(`lr_fc8_weight`)", TRAINING, needs=[need.LARGE_FOV]),
        "FC8_B_FACTOR": Setting(20.0, number(0),
            "The learning-rate factor of the bias of FC8, the LargeFOV head's output conv "
            "(`lr_fc8_bias`)", TRAINING, needs=[need.LARGE_FOV]),
        "CLASSIFIER_FACTOR": Setting(50.0, number(0),
            "The learning-rate factor of every head but LargeFOV (`lr_classifier`)",
            TRAINING, needs=[need.OTHER_HEAD]),
        "WEIGHTING_FACTOR": Setting(10.0, number(0),
            "The learning-rate factor of a weighting's own parameters (`lr_weighting`), such as "
            "the variances of `uncertainty`. They have no weight decay",
            TRAINING, needs=[need.LEARNED_WEIGHTING]),
        "MAX_GRAD_NORM": Setting(0.0, number(0),
            "The norm that the whole gradient is clipped to. 0 does not clip", TRAINING),
        "MOMENTUM": Setting(0.9, number(0, below=1),
            "The momentum of SGD, or β₁ of AdamW and Muon", TRAINING),
        "WEIGHT_DECAY": Setting(2.5e-4, number(0),
            "The optimiser's weight decay. With AdamW and Muon it is decoupled", TRAINING),
        "DECAY_NORMS_AND_BIASES": Setting(True, switch,
            "Whether weight decay also applies to the norms' parameters and to biases",
            TRAINING, needs=[need.other_than("WEIGHT_DECAY", 0)]),
        "SCHEDULER": Setting("OneCycle", one_of(SCHEDULES),
            "The learning-rate schedule: `OneCycle`, `Poly`, `Cosine`, or `Step`, which divides "
            "the rate by 10 at each quarter of the run", TRAINING),
        "CYCLE_MOMENTUM": Setting(True, switch,
            "Whether `OneCycle` also cycles the momentum, within `MOMENTUM` ± 0.05",
            TRAINING, needs=[need.value("SCHEDULER", "OneCycle")]),
        "N_WARMUP_UNITS": Setting(0, integer(0),
            "The number of optimiser updates of linear warm-up before `Poly`, `Cosine` or `Step`. "
            "`OneCycle` always warms up for the first 30% of the run",
            TRAINING, needs=[need.other_than("SCHEDULER", "OneCycle")]),
        "POLY_POWER": Setting(0.9, number(0),
            "The power of the `Poly` schedule's decay",
            TRAINING, needs=[need.value("SCHEDULER", "Poly")]),
        "TRAIN.PATIENCE": Setting(0, integer(0),
            "The number of validations in a row with no better `searcher.metric` after which "
            "training [stops](commands.md#stopping-early). 0 never stops early",
            TRAINING | FREE | RESULT),
        "TRAIN.SYNC_BN": Setting(False, switch,
            "Whether batch norms take their statistics over all slots. It is refused with several "
            "CPU slots", TRAINING | FREE, needs=[need.value("TRAIN.FREEZE_BN", False)]),
        "TRAIN.FREEZE_BN": Setting(False, switch,
            "Whether every batch norm keeps its stored statistics in training. Its scale and "
            "shift still learn", TRAINING),
        "TRAIN.REFRESH_BN": Setting(True, switch,
            "Whether to measure the batch norms' statistics again on the last 8 batches before "
            "each validation in the first 200 steps, when the running statistics lag",
            TRAINING | FREE | RESULT, needs=[need.value("TRAIN.FREEZE_BN", False)]),
        "TRAIN.DROPOUT": Setting(True, switch,
            "Whether the heads use their dropout in training", TRAINING, needs=[need.DROPOUT]),
    },
    "Speed": {
        "CACHE.ENABLED": Setting(False, switch,
            "Whether training keeps the frozen stages' features in a [cache on "
            "disk](frozen.md#the-feature-cache)", TRAINING | FREE),
        "CACHE.DIR": Setting("", text,
            "The feature cache's folder. If left out, `unite/features` in the user's cache folder",
            FOLDER | TRAINING | FREE, needs=[need.value("CACHE.ENABLED", True)]),
        "CACHE.LIMIT_GB": Setting(50.0, number(0),
            "The largest size of the feature cache in GB, for all runs together",
            TRAINING | FREE, needs=[need.value("CACHE.ENABLED", True)]),
        "SPEED.PRECISION": Setting("auto", text,
            "The precision of the network's computation: `auto`, `bfloat16`, `float16` or "
            "`float32`. `auto` is `bfloat16` on a GPU from Ampere on, `float16` with loss scaling "
            "on an older GPU, and `SPEED.CPU` on a CPU. Weights, losses and metrics are always "
            "float32", FREE | RESULT),
        "SPEED.CPU": Setting("float32", text,
            "The precision on a CPU: `float32`, `bfloat16`, `int8`, or `auto` for [what this CPU "
            "is fastest at](speed.md#precision-on-a-cpu). `int8` needs AVX2, and applies "
            "only to a frozen DINOv2",
            FREE | RESULT),
        "SPEED.MEMORY_FORMAT": Setting("auto", text,
            "The tensors' memory format: `channels_last`, `channels_first` or `auto`. `auto` is "
            "`channels_last`, except for training in float32 on a CPU", FREE),
        "SPEED.COMPILE": Setting(False, switch,
            "Whether to train through `torch.compile`, as one graph. Validation is not compiled",
            TRAINING | FREE),
        "SPEED.RECOMPUTE": Setting(False, switch,
            "Whether to use activation checkpointing, which keeps only the maps between stages "
            "and computes the rest again in the backward pass", TRAINING | FREE),
    },
}
# fmt: on
SCHEMA = {key: setting for section in SECTIONS.values() for key, setting in section.items()}

# The options that every task has, under TASKS.NAME. Its kind adds more.
TASK_SETTINGS = {
    "KIND": Setting(
        "", text, "The kind of task, if the task's name is not that of its kind", FIXED
    ),
    "LOSS": Setting("", text, "The task's training loss, in place of its kind's", TRAINING),
    "LOSS_FACTOR": Setting(
        None, number(0), "The factor of the task's loss. It overrides `MTL.LOSS_FACTORS`"
    ),
    "BASELINE": Setting(
        None,
        number(1e-6),
        "A baseline's headline score on this task, for [`overall`](metrics.md#overall)",
    ),
}
# The options of a part in any other role are FIXED.
_TRAITS_OF_OPTIONS = {
    parts.LOSS: TRAINING,
    parts.CROSS_TASK_LOSS: TRAINING,
    parts.WEIGHTING: TRAINING,
    parts.TRANSFORM: TRAINING,
    parts.CALLBACK: TRAINING | FREE,
}


def setting_of(key: str) -> Setting | None:
    """Return the declaration of a dotted key, which may be an option of a task or of a part."""
    match key.split("."):
        case ["TASKS", _, name] if name in TASK_SETTINGS:
            return TASK_SETTINGS[name]
        case ["TASKS", task, name] if option := parts.task_options(task).get(name):
            declared = Setting(option.default, of_option(option), option.meaning)
            return SCHEMA.get(option.overrides, declared)
        case ["OPTIONS", part_name, name] if part := parts.plugged_in().get(part_name):
            traits = _TRAITS_OF_OPTIONS.get(part.role, FIXED)
            for option in part.options:
                if option.name == name:
                    return Setting(option.default, of_option(option), option.meaning, traits)
    return SCHEMA.get(key)


def has(key: str, trait: Trait) -> bool:
    """Return whether the setting `key` has any of the flags in `trait`."""
    return bool((setting := setting_of(key)) and trait & setting.traits)
