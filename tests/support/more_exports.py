"""The scene of `exports`, written as CVAT's XML, Label Studio, VIA and Supervisely export it."""

import base64
import io
import zlib
from itertools import groupby

import numpy as np
from PIL import Image

from tests.support.datasets import add_line
from tests.support.exports import (
    HEIGHT,
    NAMES,
    SPLITS,
    WIDTH,
    boxes,
    each,
    outline,
    photo,
    write_json,
)


def corners(box):
    return np.reshape(outline(*box), (4, 2))


def cvat_document(images):
    labels = "".join(f"<label><name>{name}</name><type>any</type></label>" for name in NAMES[1:])
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n'
        f"<meta><project><labels>{labels}</labels></project></meta>\n{images}</annotations>"
    )


def cvat_image(number, subset, shapes):
    size = f'width="{WIDTH}" height="{HEIGHT}"'
    return f'<image id="{number}" name="f{number}.png" subset="{subset}" {size}>{shapes}</image>\n'


def cvat_xml(root):
    """The crate is a mask, and the pallet a polygon."""
    images = ""
    for split, number in each():
        photo(root / f"images/{split.title()}/f{number}.png", number)
        (left, top, right, bottom), pallet = boxes(number).values()
        width, height = right - left, bottom - top
        points = ";".join(f"{x}.00,{y}.00" for x, y in corners(pallet))
        shapes = (
            f'<mask label="crate" rle="0, {width * height}" left="{left}" top="{top}" '
            f'width="{width}" height="{height}" z_order="0"/>'
            f'<polygon label="pallet" points="{points}" z_order="0"/>'
        )
        images += cvat_image(number, split.title(), shapes)
    add_line(root / "annotations.xml", cvat_document(images))


def brush(alpha):
    """Label Studio's run lengths of an RGBA image: long runs repeat, and short ones are listed."""
    values = np.repeat(alpha.ravel(), 4).tolist()
    bits = f"{len(values):032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    for value, run in groupby(values):
        count = len(list(run))
        if count <= 8:
            bits += f"000{count - 1:03b}" + count * f"{value:08b}"
        else:
            bits += f"111{count - 1:016b}{value:08b}"
    bits += "0" * (-len(bits) % 8)
    return [int(bits[start : start + 8], 2) for start in range(0, len(bits), 8)]


def label_studio_result(form, name, **value):
    return {
        "original_width": WIDTH,
        "original_height": HEIGHT,
        "type": f"{form}labels",
        "value": {**value, f"{form}labels": [name]},
    }


def label_studio_task(url, *results):
    return {"annotations": [{"result": results, "was_cancelled": False}], "data": {"image": url}}


def label_studio(root):
    """The crate is drawn with the brush, and the pallet as a polygon."""
    for split, numbers in SPLITS.items():
        tasks = []
        for number in numbers:
            photo(root / f"images/f{number}.png", number)
            (left, top, right, bottom), pallet = boxes(number).values()
            alpha = np.zeros((HEIGHT, WIDTH), np.uint8)
            alpha[top:bottom, left:right] = 255
            percents = (100 * corners(pallet) / (WIDTH, HEIGHT)).tolist()
            results = (
                label_studio_result("brush", "crate", format="rle", rle=brush(alpha)),
                label_studio_result("polygon", "pallet", points=percents),
            )
            tasks.append(label_studio_task(f"/data/upload/1/0a1b2c3d-f{number}.png", *results))
        write_json(root / f"{split}.json", tasks)


def via_region(attributes, form, **fields):
    return {"shape_attributes": {"name": form, **fields}, "region_attributes": attributes}


def via_polygon(attributes, box):
    x, y = corners(box).T.tolist()
    return via_region(attributes, "polygon", all_points_x=x, all_points_y=y)


def via_image(number, regions):
    name = f"f{number}.png"
    return {f"{name}1": {"filename": name, "size": 1, "regions": regions, "file_attributes": {}}}


def via(root):
    for split, numbers in SPLITS.items():
        images = {}
        for number in numbers:
            photo(root / f"{split}/f{number}.png", number)
            regions = [via_polygon({"name": NAMES[i]}, box) for i, box in boxes(number).items()]
            images |= via_image(number, regions)
        write_json(root / split / "via_region_data.json", images)


def supervisely_bitmap(name, left, top, pixels):
    picture, file = Image.fromarray(pixels.astype(np.uint8)), io.BytesIO()
    picture.putpalette([0, 0, 0, 255, 255, 255])
    picture.save(file, "PNG", transparency=0)
    text = base64.b64encode(zlib.compress(file.getvalue())).decode()
    bitmap = {"data": text, "origin": [left, top]}
    return {"classTitle": name, "geometryType": "bitmap", "bitmap": bitmap}


def supervisely_shape(name, form, exterior, *interior):
    points = {"exterior": exterior, "interior": interior}
    return {"classTitle": name, "geometryType": form, "points": points}


def supervisely_json(*objects):
    return {"tags": [], "size": {"height": HEIGHT, "width": WIDTH}, "objects": objects}


def supervisely(root):
    """The crate is a bitmap, and the pallet a polygon through its outermost pixels."""
    classes = [{"title": "crate", "shape": "bitmap"}, {"title": "pallet", "shape": "polygon"}]
    write_json(root / "meta.json", {"classes": classes, "tags": [], "projectType": "images"})
    for split, number in each():
        photo(root / f"{split}/img/f{number}.png", number)
        (left, top, right, bottom), (x0, y0, x1, y1) = boxes(number).values()
        content = supervisely_json(
            supervisely_shape("pallet", "polygon", corners((x0, y0, x1 - 1, y1 - 1)).tolist()),
            supervisely_bitmap("crate", left, top, np.ones((bottom - top, right - left))),
        )
        write_json(root / f"{split}/ann/f{number}.png.json", content)


WRITERS = {
    cvat_xml: "CVAT XML",
    label_studio: "Label Studio",
    via: "VIA",
    supervisely: "Supervisely",
}
