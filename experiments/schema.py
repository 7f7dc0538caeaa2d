"""Every setting, with its default and its parser. docs/settings.md explains each."""

from fractions import Fraction
from typing import Any, NamedTuple

from PIL import ImageColor

from data.labels import NORMAL_PROTOCOLS
from experiments.datasets import DATASETS
from experiments.values import Parser, integer, list_of, number, one_of, pairs_of, switch, text
from modules.backbones import BACKBONES
from modules.fusions import FUSIONS
from modules.mixing import INIT_METHODS
from modules.predictor import MIN_SIDE
from modules.similarity import SIMILARITIES
from modules.unite_layer import CONTEXT_SOURCES, RECONSTRUCTIONS
from utils.optimiser import OPTIMISERS
from utils.schedules import SCHEDULES
from utils.speed import MEMORY_FORMATS, PRECISIONS
from utils.tasks import TASKS
from utils.tasks.normal import NORMAL_LOSSES
from utils.weighting import WEIGHTINGS


class Setting(NamedTuple):
    default: Any
    parser: Parser


def _side(own: int) -> Parser:
    def parser(value: Any) -> int:
        side = int(integer()(value))
        if side < MIN_SIDE and side != own:
            raise ValueError(f"at least {MIN_SIDE} pixels, or {own} for the image's own size")
        return side

    return parser


def _patches(value: Any) -> int | list[int]:
    try:
        return list_of(integer(1), 2)(value) if isinstance(value, list) else integer(1)(value)
    except ValueError:
        raise ValueError("a count from 1, or two as [rows, columns]") from None


def _stride(value: Any) -> int:
    if (stride := int(integer()(value))) not in (8, 16):
        raise ValueError("8 or 16")
    return stride


def _colour(value: Any) -> list[int]:
    try:
        if isinstance(value, str):
            return list(ImageColor.getrgb(value)[:3])
        return list_of(integer(0, below=256), 3)(value)
    except ValueError:
        raise ValueError("[red, green, blue] in 0..255, or '#rrggbb' in quotes") from None


def _unit(value: Any) -> float:
    named = {"m": "1", "cm": "0.01", "mm": "0.001"}.get(str(value), str(value))
    try:
        return number(0)(float(Fraction(named)) if "/" in named else named)
    except (ValueError, ZeroDivisionError):
        raise ValueError("m, cm, mm, or a length in metres such as 1/256") from None


def _augmentation(section: str, size: list[int], on: bool) -> dict[str, Setting]:
    return {
        f"{section}.OUTPUT_SIZE": Setting(size, list_of(_side(own=-1), 2)),
        f"{section}.RANDOM_SCALE": Setting(on, switch),
        f"{section}.RANDOM_MIRROR": Setting(on, switch),
        f"{section}.RANDOM_CROP": Setting(on, switch),
        f"{section}.RANDOM_JITTER": Setting(False, switch),
    }


SCHEMA = {
    "DATASET_NAME": Setting("nyud", one_of(DATASETS)),
    "DATASET_DIR": Setting("", text),
    "CLASS_NAMES": Setting([], list_of(text)),
    "IGNORE_LABEL": Setting(255, integer()),
    "LABELS.OFFSET": Setting(0, integer(0, below=2**16)),
    "LABELS.VALUE_MAP": Setting([], pairs_of(integer())),
    "LABELS.COLORS": Setting([], list_of(_colour)),
    "LABELS.DEPTH_UNIT": Setting(0.0, _unit),
    "LABELS.NORMAL_X_CHANNEL": Setting(0, integer(0, below=3)),
    "TASKONOMY.SPLIT_FILE": Setting("", text),
    "TASKONOMY.EVALUATE_ON": Setting("val", one_of(("val", "test"))),
    "NORMAL_PROTOCOL": Setting("geometric", one_of(NORMAL_PROTOCOLS)),
    "INPUT_SHORT_SIDE": Setting(0, _side(own=0)),
    "ROOMS.N_TRAIN": Setting(512, integer(1)),
    "ROOMS.N_VAL": Setting(64, integer(1)),
    "ROOMS.SIZE": Setting([97, 129], list_of(integer(MIN_SIDE), 2)),
    **_augmentation("TRAIN", [321, 321], on=True),
    "TRAIN.SCALE_RANGE": Setting([0.5, 1.5], list_of(number(0.01), 2)),
    "TRAIN.VIEWS": Setting(0, integer(0)),
    "TRAIN.SYNC_BN": Setting(False, switch),
    "TRAIN.FREEZE_BN": Setting(False, switch),
    "TRAIN.DROPOUT": Setting(True, switch),
    "TRAIN.HOLDOUT": Setting(0.0, number(0, below=1)),
    **_augmentation("TEST", [-1, -1], on=False),
    "TEST.LIMIT": Setting(0, integer(0)),
    "INFERENCE.WINDOW": Setting([640, 1024], list_of(_side(own=-1), 2)),
    "INFERENCE.OVERLAP": Setting(0.25, number(0, below=0.9)),
    "INFERENCE.MIRROR": Setting(False, switch),
    "INFERENCE.SCALES": Setting([1.0], list_of(number(0.1, below=8))),
    "MTL.TASKS": Setting(["seg", "normal"], list_of(one_of(TASKS))),
    "MTL.N_OUTPUT_PER_TASK": Setting([], list_of(integer(1))),
    "MTL.LOSS_FACTORS": Setting([], list_of(number(0))),
    "MTL.WEIGHTING": Setting("fixed", one_of(WEIGHTINGS)),
    "MTL.BACKBONE_TYPE": Setting("VGG16V1", one_of(BACKBONES)),
    "MTL.WEIGHT_DIR": Setting("", text),
    "MTL.WEIGHT_PER_TASK": Setting([], list_of(text)),
    "LOSS.CLASS_BALANCE": Setting(0.0, number(0, below=2)),
    "LOSS.NORMAL": Setting("cosine", one_of(NORMAL_LOSSES)),
    "LOSS.STRIDE": Setting(1, integer(1)),
    "MODEL.FUSION": Setting("unite", one_of(FUSIONS)),
    "MODEL.SHARED_STAGES": Setting(0, integer(-1)),
    "MODEL.FROZEN_STAGES": Setting(0, integer(-1)),
    "MODEL.N_ADAPTERS": Setting(0, integer(0)),
    "MODEL.ADAPTER_WIDTH": Setting(128, integer(1)),
    "MODEL.OUTPUT_STRIDE": Setting(8, _stride),
    "MODEL.N_PATCHES": Setting([4, 4, 4, 4, 4], list_of(_patches)),
    "MODEL.SIMILARITY": Setting("additive", one_of(SIMILARITIES)),
    "MODEL.RECONSTRUCT_SRC": Setting("unpool", one_of(RECONSTRUCTIONS)),
    "MODEL.CONTEXT_FROM": Setting("own", one_of(CONTEXT_SOURCES)),
    "MODEL.INIT_METHOD": Setting("constant", one_of(INIT_METHODS)),
    "MODEL.INIT_WEIGHTS": Setting([0.9, 0.1], list_of(number())),
    "MODEL.SHORTCUT": Setting(True, switch),
    "MODEL.BN_BEFORE_ACTIVATION": Setting(False, switch),
    "MODEL.RESIDUAL": Setting(False, switch),
    "CACHE.ENABLED": Setting(False, switch),
    "CACHE.DIR": Setting("", text),
    "SPEED.PRECISION": Setting("auto", one_of(PRECISIONS)),
    "SPEED.MEMORY_FORMAT": Setting("auto", one_of(MEMORY_FORMATS)),
    "SPEED.COMPILE": Setting(False, switch),
    "SPEED.RECOMPUTE": Setting(False, switch),
    "OPTIMIZER": Setting("SGD", one_of(OPTIMISERS)),
    "BASE_LR": Setting(1e-3, number(0)),
    "BASE_FACTOR": Setting(1.0, number(0)),
    "ADAPTER_FACTOR": Setting(50.0, number(0)),
    "UNITES_FACTOR": Setting(100.0, number(0)),
    "HEAD_FACTOR": Setting(50.0, number(0)),
    "FC8_W_FACTOR": Setting(10.0, number(0)),
    "FC8_B_FACTOR": Setting(20.0, number(0)),
    "CLASSIFIER_FACTOR": Setting(50.0, number(0)),
    "WEIGHTING_FACTOR": Setting(10.0, number(0)),
    "MAX_GRAD_NORM": Setting(0.0, number(0)),
    "MOMENTUM": Setting(0.9, number(0, below=1)),
    "CYCLE_MOMENTUM": Setting(True, switch),
    "WEIGHT_DECAY": Setting(2.5e-4, number(0)),
    "DECAY_NORMS_AND_BIASES": Setting(True, switch),
    "SCHEDULER": Setting("OneCycle", one_of(SCHEDULES)),
    "N_WARMUP_UNITS": Setting(0, integer(0)),
    "POLY_POWER": Setting(0.9, number(0)),
}

# One entry a task. Left empty, they follow from the tasks and the data set.
PER_TASK = ("MTL.N_OUTPUT_PER_TASK", "MTL.LOSS_FACTORS", "MTL.WEIGHT_PER_TASK")
# How files hold their labels, for the layouts that leave that open.
ENCODINGS = (
    "IGNORE_LABEL",
    "LABELS.OFFSET",
    "LABELS.VALUE_MAP",
    "LABELS.COLORS",
    "LABELS.DEPTH_UNIT",
)
FOLDERS = ("DATASET_DIR", "MTL.WEIGHT_DIR", "CACHE.DIR")
