import json
import signal
import sys

import pytest

from benchmarks import gpu_check
from tests.gpu.test_trial import scored_on_the_cpu
from tests.support.commands import metrics


def test_a_part_that_fails_or_hangs_hides_no_other(tmp_path, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as in a background job
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    passing = "def test_a(): pass\n"
    scripts = {
        "dies": "import os; os._exit(3)",
        "fails": f"{passing}def test_b(): assert 1 == 2",
        "hangs": f"{passing}def test_b(): __import__('time').sleep(99)",
        "passes": passing,
    }
    for name, script in scripts.items():
        (tmp_path / f"{name}.py").write_text(script)
    parts = {name: gpu_check.Part(1, str(tmp_path / f"{name}.py")) for name in scripts}
    run = gpu_check._run
    monkeypatch.setattr(gpu_check, "PARTS", parts)
    monkeypatch.setattr(gpu_check, "_set_up", lambda _: "a machine")
    monkeypatch.setattr(
        gpu_check, "_run", lambda c, log, s: run(c, log, 16 if log.stem == "hangs" else s)
    )
    monkeypatch.setattr(sys, "argv", ["gpu_check", f"--out={tmp_path}"])
    with pytest.raises(SystemExit, match="PARTS='dies fails hangs'"):
        gpu_check.main()
    found = json.loads((tmp_path / "gpu-check.json").read_text())["parts"]
    assert {name: (part["outcome"], part.get("passed")) for name, part in found.items()} == {
        "dies": ("failed", None),
        "fails": ("failed", 1),
        "hangs": ("out of time", 1),
        "passes": ("passed", 1),
    }
    assert "| | test_b | | failed |" in (tmp_path / "gpu-check.md").read_text()


def test_without_a_gpu_it_says_how_to_rehearse_and_does(tmp_path, monkeypatch):
    for name in ("UNITE_TEST_DEVICE", "UNITE_REHEARSAL"):
        monkeypatch.setenv(name, "")  # so that it is put back
    monkeypatch.setattr(gpu_check, "run_part", lambda *_: {"outcome": "passed", "seconds": 0})
    monkeypatch.setattr(sys, "argv", ["gpu_check", f"--out={tmp_path}", f"--bundle={tmp_path}/no"])
    with pytest.raises(SystemExit, match="CPU=1"):
        gpu_check.main()
    sys.argv.append("--cpu")
    gpu_check.main()
    assert "standing in for a GPU" in (tmp_path / "gpu-check.md").read_text()


def test_the_command_by_which_its_trials_are_scored_on_a_cpu(tiny_run):
    assert scored_on_the_cpu(tiny_run)["mIoU"] == pytest.approx(metrics(tiny_run)["mIoU"], abs=0.01)
