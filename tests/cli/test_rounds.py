"""The manual's two rounds, from a plain folder of photos to the comparison of two models."""

import json
import re
import shlex
from pathlib import Path
from zlib import crc32

import unite as api
from tests.cli.test_label import call, question
from tests.support.commands import ROOT, sets, unite
from tests.support.labelling import SMALL, labelling
from tests.support.photos import photo
from unite.data.marks import UNTOUCHED
from unite.data.splits.seen import Seen
from unite.inference.trained import record_at
from unite.storage.selection import find_checkpoint

SIZE = WIDTH, HEIGHT = 129, 97
# These only make the runs quick and free of downloads.
QUICK = ["--batches", 2, "--batch-size", 2, *sets(SMALL | {"TRAIN.HEAD_CROP": 32})]


def add_photos(numbers):
    """The left half of each is dark."""
    for number in numbers:
        picture = photo(number, SIZE)
        picture.paste(picture.point(lambda value: value // 4).crop((0, 0, 64, HEIGHT)))
        picture.save(f"photos/{number}.jpg")


def correct(path):
    halves = {"shade": [[0, 0], [63, HEIGHT]], "sun": [[64, 0], [WIDTH, HEIGHT]]}
    shapes = [{"label": k, "points": v, "shape_type": "rectangle"} for k, v in halves.items()]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"shapes": shapes}))


def sides(run):
    """Return the numbers of the photos that a run trained on, and of those that it held out."""
    seen, paths = (
        Seen.from_record(record_at(find_checkpoint(Path(run)))),
        Path("photos").glob("*.jpg"),
    )
    by_stem = {crc32(path.stem.encode()): path.stem for path in paths}
    return [
        {by_stem[stem] for stem in part.rows["stem"]} for part in (seen.training, seen.validation)
    ]


def test_the_manual_leads_through_two_rounds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    block = re.search(r"(^    .*\n)+", (ROOT / "docs/improving.md").read_text(), re.M)[0]
    assert "--set" not in block
    steps = [shlex.split(line, comments=True) for line in block.splitlines()]
    label, first, suggest, labelme, second, evaluate = (words[1:] for words in steps)
    Path("photos").mkdir()
    add_photos(range(8))

    assert label == ["label", "photos"]
    with labelling(tmp_path / "photos") as opened:
        address = call(opened)[1]
        for _ in range(24):
            asked = next(filter(None, (question(address) for _ in range(1000))))
            answer = [asked["place"], None, "shade" if asked["place"][1] < 64 else "sun"]
            assert call(address, "change", [answer])[0] == 200
    unite(*first, *QUICK)
    trained, held_out = sides("runs/first")

    add_photos(range(8, 12))
    assert shlex.join(["labelme", *labelme]) in unite(*suggest).stdout.replace(f"{tmp_path}/", "")
    picked = sorted(Path(labelme[0]).glob("*.json"), key=lambda path: -int(path.stem))
    assert len(picked) == 10
    assert not held_out & {path.stem for path in picked}
    left, accepted, *corrected = picked
    assert int(accepted.stem) >= 8  # so these two have no points
    unite("accept", "photos", accepted.stem)
    for path in corrected:
        correct(path)
    said = unite(*second, *QUICK).stderr
    assert f"{UNTOUCHED}: 1, as in" in said
    assert "The earlier run has MODEL.HEAD=pyramid." in said

    trained_later, held_out_later = sides("runs/second")
    assert trained < trained_later
    assert held_out <= held_out_later
    assert not held_out_later & trained_later
    assert {p.stem for p in picked} - trained_later - held_out_later == {left.stem}
    assert "second against first" in unite(*evaluate).stdout
    for results in api.evaluate(evaluate[1:3], per_frame=True)["runs"].values():
        assert {Path(name).stem for name in results["frames"]} == held_out_later
