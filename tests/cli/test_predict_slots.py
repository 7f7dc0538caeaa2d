"""Several slots write what one does, here and under Determined's launcher."""

import json
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

from tests.cli.test_predict_rasters import files, read, write_map
from tests.support.commands import FORKED_PYTHON, ROOT, refusal, sets, unite
from tests.support.container import launch
from tests.support.photos import photo
from tests.support.submitting import submit
from unite.inference.predict.shares import check_is_shared, share_of
from unite.utils.errors import UserError
from unite.utils.slots import Slot

# It sends small rasters down the path of large ones, and notes what each process predicts.
SPY = """
import os, signal
from pathlib import Path
from unite.inference.predict import parts, pipeline, rasters
from unite.plugins import Writer, register

parts._MOST_WHOLE, rasters.TILE, rasters._WIDEST_LANE = 0, 48, 96
pipeline.raster_scale = lambda _, source: (1.0, 1.0) if source.georeference else None
save = parts.Parts._save

def noting(self, block):
    rank = os.environ.get("LOCAL_RANK", "0")
    if rank == "1" and Path(__file__).with_name("die").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    with Path(__file__).with_name("parts.txt").open("a") as file:
        file.write(rank)
    save(self, block)

parts.Parts._save = noting

@register("ranks")
class Ranks(Writer):
    streams, summary_files = True, ["ranks.txt"]

    def write(self, image, paths):
        return os.environ.get("LOCAL_RANK", "0")

    def summarise(self, records, folder):
        return ["".join(records.values())]
"""


def photos(folder, count):
    folder.mkdir()
    for number in range(count):
        photo(number, (40 + number % 3, 40)).save(folder / f"{number}.png")
    return folder


def command(*arguments, status=0):
    """Run a command in a process of its own, since the spy changes modules."""
    words = [*FORKED_PYTHON, "-m", "unite", *map(str, arguments)]
    result = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == status, result.stderr
    return result.stderr


def test_each_input_has_one_slot_and_no_slot_has_much_more_than_its_part():
    random = np.random.default_rng(0)
    for n_slots in (2, 3, 8):
        sides = (10 * random.pareto(1, random.integers(1, 60)) + 1).astype(int).tolist()
        sources = [type("Source", (), {"file": ROOT / "a.tif", "size": (s, s)}) for s in sides]
        shares = [share_of(sources, Slot(rank, n_slots)) for rank in range(n_slots)]
        assert sorted(sources.index(s) for share in shares for s in share.inputs) == [
            *range(len(sources))
        ]
        assert all(share.common == shares[0].common for share in shares)
        alone = [sum(s.size[0] ** 2 for s in inputs if s not in both) for both, inputs in shares]
        assert max(alone) - min(alone) <= np.square(sides).sum() / n_slots / 4


def test_a_folder_that_a_machine_lacks_is_refused(tmp_path):
    other = SimpleNamespace(rank=1, broadcast=lambda _: "absent", allgather=lambda v: [True, v])
    with pytest.raises(UserError, match=r"Slot 1 has another folder.*mounted on all machines"):
        check_is_shared(tmp_path, other)


def test_two_slots_write_and_report_what_one_does(tiny_run, tmp_path, capfd):
    inputs = photos(tmp_path / "photos", 5)
    (inputs / "9.png").write_bytes(b"no picture")  # which falls to the second slot
    for slots in (1, 2):
        options = ("--out", tmp_path / str(slots), "--format", "coco", "--slots", slots)
        result = unite("predict", tiny_run, inputs, *options, status=2)
        assert "Predicted 5 images" in result.stdout
        assert "1 of 6 images could not be read" in result.stderr
        assert (result.stderr + capfd.readouterr().err).count("Skipped: ") == 1
    one, two = files(tmp_path / "1"), files(tmp_path / "2")
    assert one.keys() == two.keys()
    for name in one:  # the number of threads changes the last digits of a float
        if name.endswith(".npy"):
            arrays = (np.load(tmp_path / slots / name) for slots in "12")
            np.testing.assert_allclose(*arrays, atol=1e-4)
        elif not name.startswith("preview"):
            assert one[name] == two[name], name
    assert "5 of the 6 inputs had" in refusal("predict", tiny_run, inputs, *options[:-2])


@pytest.mark.slow
def test_slots_share_a_raster_and_go_on_after_one_is_killed(tiny_run, tmp_path):
    write_map(tmp_path / "map.tif")
    (tmp_path / "spy.py").write_text(SPY)
    options = ["predict", tiny_run, tmp_path / "map.tif", "--format=gpkg"]
    options += sets({"PLUGINS": tmp_path / "spy.py"})
    command(*options, "--out", tmp_path / "1")
    assert (tmp_path / "parts.txt").read_text() == "0" * 6
    (tmp_path / "parts.txt").unlink()

    (tmp_path / "die").touch()
    options += ["--out", tmp_path / "2", "--slots", 2]
    assert "Slot 1 died" in command(*options, status=1)
    assert not files(tmp_path / "2")
    (tmp_path / "die").unlink()
    command(*options)
    assert sorted((tmp_path / "parts.txt").read_text()) == [*"000111"]
    assert np.array_equal(read(tmp_path / "1/seg/map.tif"), read(tmp_path / "2/seg/map.tif"))
    assert files(tmp_path / "1")["gpkg/map.gpkg"] == files(tmp_path / "2")["gpkg/map.gpkg"]
    assert not (tmp_path / "2/.unite-records").exists()


@pytest.mark.slow
def test_determineds_launcher_shares_files_and_windows(master, tiny_run, tmp_path):
    inputs, out = photos(tmp_path / "inputs", 3), tmp_path / "out"
    write_map(inputs / "map.tif")
    (tmp_path / "spy.py").write_text(SPY)
    trial = submit(master, "distributed.yaml")
    trial.experiment.config["entrypoint"] = (
        f"python3 -m determined.launch.torch_distributed unite predict {tiny_run} {inputs} "
        f"--out {out} --slots 2 --format ranks --format geojson --set PLUGINS={tmp_path}/spy.py"
    )
    status, log = launch(master, trial, hook=True)
    assert status == 0, log
    assert (out / "ranks.txt").read_text() == "1010"  # in the order of the inputs
    assert sorted((tmp_path / "parts.txt").read_text()) == [*"000111"]
    assert json.loads((out / "geojson/map.geojson").read_text())["features"]
    assert len(list(out.glob("seg/*.png"))) == 3
