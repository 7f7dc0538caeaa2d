"""Render the HTML page of questions, with its pictures embedded."""

import base64
import io
import os
from hashlib import sha256
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from unite.data import points
from unite.labelling.suggest import Round

_FRAME_SIDE, _CLOSE_SIDE = 800, 256  # at most, in the page
_CLOSE_SHARE = 0.25  # of the shorter side


def render_page(round_: Round) -> str:
    frames: list[dict[str, Any]] = []
    questions = []
    for member, asked in groupby(round_.questions, lambda question: question.member):
        image = member.frames.image(member.number)
        reach = max(round(_CLOSE_SHARE * min(image.size) / 2), 1)
        for _, x, y, likely, alike in asked:
            close = image.crop((x - reach, y - reach, x + reach + 1, y + reach + 1))
            question = {"frame": len(frames), "x": x, "y": y, "alike": alike}
            questions.append(
                question | {"likely": [*likely.items()], "close": _address(close, _CLOSE_SIDE)}
            )
        name = member.frames.name(member.number)
        frames.append({"name": name, "size": image.size, "picture": _address(image, _FRAME_SIDE)})
    path = round_.folder.points_file.resolve()
    table = points.read_points(round_.folder.points_file)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True
    )
    return environment.get_template("page.html").render(
        path=path,
        data={
            "key": f"unite-{sha256(os.fsencode(path)).hexdigest()[:16]}",
            "file": {"text": table.text, "delimiter": table.delimiter, "header": table.header},
            "asked": [(row.image, *row.point[:2]) for row in table.rows],
            "classes": round_.classes,
            "frames": frames,
            "questions": questions,
        },
    )


def _address(picture: Image.Image, side: int) -> str:
    """Return the picture as a JPEG data URL, at most `side` pixels wide and high."""
    (picture := picture.copy()).thumbnail((side, side))
    picture.save(content := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
