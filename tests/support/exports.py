"""One drawn scene, written as each annotation tool exports it."""

import json
from itertools import groupby

import numpy as np
from PIL import Image
from pycocotools import mask as coco

from tests.support.datasets import add_line, save

NAMES = ("background", "crate", "pallet")
COLOURS = np.array([[0, 0, 0], [250, 50, 83], [51, 221, 255]], np.uint8)
HEIGHT, WIDTH = 48, 64
SPLITS = {"train": (0, 1), "val": (2, 3)}


def boxes(number):
    """By class: left, top, right and bottom, on the pixels' edges. The crate lies on the pallet."""
    return {1: (20 + number, 8, 36 + number, 30), 2: (6, 24, 58, 44 - number)}


def outline(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


def mask(number):
    values = np.zeros((HEIGHT, WIDTH), np.uint8)
    for index, (left, top, right, bottom) in reversed(boxes(number).items()):
        values[top:bottom, left:right] = index
    return values


def photo(path, number):
    return save(path, COLOURS[mask(number)] // 2 + np.uint8(60 + number))


def write_json(path, content):
    add_line(path, json.dumps(content))


def coco_json(numbers, ids=(4, 9), encode=lambda box: [outline(*box)], prefix="", parent=()):
    shapes = [(n, ids[index - 1], box) for n in numbers for index, box in boxes(n).items()]
    own = [
        {"id": i, "name": n, "supercategory": "crate"} for i, n in zip(ids, NAMES[1:], strict=True)
    ]
    return {
        "categories": [*parent, *own],
        "images": [
            {"id": n, "file_name": f"{prefix}f{n}.png", "height": HEIGHT, "width": WIDTH}
            for n in numbers
        ],
        "annotations": [
            {"id": 70 + i, "image_id": n, "category_id": category, "segmentation": encode(box)}
            for i, (n, category, box) in enumerate(shapes)
        ],
    }


def run_lengths(box):
    """The crate's as a string, and the pallet's as a list."""
    pixels = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    pixels[box[1] : box[3], box[0] : box[2]] = 1
    counts = [len(list(run)) for _, run in groupby(pixels.ravel("F"))]
    text = coco.encode(pixels)["counts"].decode()
    return {"size": [HEIGHT, WIDTH], "counts": text if box[1] == 8 else counts}


def each(splits=SPLITS):
    return [(split, number) for split, numbers in splits.items() for number in numbers]


ROBOFLOW = {"train": (0, 1), "valid": (2, 3), "test": (4,)}


def coco_roboflow(root):
    parent = [{"id": 0, "name": "crate", "supercategory": "none"}]
    for split, numbers in ROBOFLOW.items():
        content = coco_json(numbers, (1, 2), parent=parent)
        write_json(root / split / "_annotations.coco.json", content)
    for split, number in each(ROBOFLOW):
        photo(root / f"{split}/f{number}.png", number)


def coco_cvat(root):
    for split, numbers in SPLITS.items():
        content = coco_json(numbers, encode=run_lengths)
        write_json(root / f"annotations/instances_{split.title()}.json", content)
    for split, number in each():
        photo(root / f"images/{split.title()}/f{number}.png", number)


def coco_itself(root):
    for (split, numbers), ids in zip(SPLITS.items(), [(0, 1), (7, 3)], strict=True):
        write_json(root / f"annotations/instances_{split}2017.json", coco_json(numbers, ids))
        write_json(root / f"annotations/captions_{split}2017.json", {"images": []})
    for split, number in each():
        photo(root / f"{split}2017/f{number}.png", number)


def coco_at_the_root(root):
    for split, numbers in SPLITS.items():
        write_json(root / f"{split}.json", coco_json(numbers, prefix="..\\media\\upload\\"))
    for _, number in each():
        photo(root / f"images/f{number}.png", number)


def labelme_json(number, *more):
    (left, top, right, bottom), (x0, y0, x1, y1) = boxes(number).values()
    pallet = np.reshape(outline(x0, y0, x1 - 1, y1 - 1), (4, 2)).tolist()
    crate = [[right - 1, bottom - 1], [left, top]]
    shapes = [("pallet", pallet, None), ("crate", crate, "rectangle"), *more]
    return {
        "shapes": [dict(zip(("label", "points", "shape_type"), s, strict=True)) for s in shapes],
        "imagePath": f"..\\photos\\f{number}.png",
        "imageHeight": HEIGHT,
        "imageWidth": WIDTH,
    }


def labelme(root, images="", labels=""):
    for split, number in each():
        photo(root / split / images / f"f{number}.png", number)
        write_json(root / split / labels / f"f{number}.json", labelme_json(number))


def labelme_in_seg(root):
    labelme(root, "images", "seg")
    add_line(root / "labels.txt", "__ignore__\n_background_\ncrate\npallet")


def yolo(root, folder="{split}/{part}", splits=ROBOFLOW, names="['crate', 'pallet']"):
    add_line(root / "data.yaml", f"train: ../train/images\nnames: {names}")
    for split, number in each(splits):
        photo(root / folder.format(split=split, part="images") / f"f{number}.png", number)
        for index, box in boxes(number).items():
            shares = (np.reshape(outline(*box), (4, 2)) / (WIDTH, HEIGHT)).ravel()
            line = " ".join([str(index - 1), *(f"{share:.6f}" for share in shares)])
            add_line(root / folder.format(split=split, part="labels") / f"f{number}.txt", line)


def yolo_by_part(root):
    yolo(root, "{part}/{split}", SPLITS, "{1: pallet, 0: crate}")


def voc(root, encode=None):
    for split, number in each():
        photo(root / f"JPEGImages/f{number}.png", number)
        add_line(root / f"ImageSets/Segmentation/{split}.txt", f"f{number}")
        add_line(root / "ImageSets/Segmentation/trainval.txt", f"f{number}")
        indexed = Image.fromarray(mask(number))
        indexed.putpalette(COLOURS.tobytes())
        save(root / f"SegmentationClass/f{number}.png", encode(mask(number)) if encode else indexed)
    if not encode:
        add_line(root / "class_names.txt", "_background_\ncrate\npallet")


def cvat_masks(root):
    voc(root, COLOURS.__getitem__)
    rows = (f"{name}:{r},{g},{b}::" for name, (r, g, b) in zip(NAMES, COLOURS, strict=True))
    add_line(root / "labelmap.txt", "\n".join(["# label:color_rgb:parts:actions", *rows]))


def roboflow_masks(root):
    for split, number in each(ROBOFLOW):
        photo(root / f"{split}/f{number}.png", number)
        save(root / f"{split}/f{number}_mask.png", 2 * mask(number))
        rows = "Pixel Value, Class\n0, background\n2, crate\n4, pallet"
        (root / split / "_classes.csv").write_text(rows)


def cvat_cityscapes(root):
    for split, number in each():
        photo(root / f"imgsFine/leftImg8bit/{split}/f{number}_leftImg8bit.png", number)
        save(root / f"gtFine/{split}/f{number}_gtFine_labelIds.png", mask(number))
        save(root / f"gtFine/{split}/f{number}_gtFine_color.png", COLOURS[mask(number)])
    rows = (f"{r} {g} {b} {name}" for name, (r, g, b) in zip(NAMES, COLOURS, strict=True))
    add_line(root / "label_colors.txt", "\n".join(rows))


def suffixed_masks(root):
    for split, number in each():
        photo(root / f"{split}/images/f{number}.png", number)
        save(root / f"{split}/seg/f{number}_L.png", mask(number))
    add_line(root / "class_names.txt", "__ignore__\n_background_\ncrate\npallet")


WRITERS = {
    coco_roboflow: "COCO",
    coco_cvat: "COCO",
    coco_itself: "COCO",
    coco_at_the_root: "COCO",
    labelme: "LabelMe",
    labelme_in_seg: "LabelMe",
    yolo: "YOLO",
    yolo_by_part: "YOLO",
    voc: "VOC",
    cvat_masks: "CVAT's masks",
    roboflow_masks: "Roboflow",
    cvat_cityscapes: "Cityscapes",
    suffixed_masks: "plain",
}
