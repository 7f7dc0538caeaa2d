"""The trial under Determined's own commands."""

import subprocess

from tests.support.commands import FORKED_PYTHON, offline_environment, weights
from unite.storage.selection import find_checkpoint


def test_determined_opens_a_checkpoint(tiny_run, tmp_path):
    script = (
        "import sys, torch; from determined import pytorch\n"
        "trial = pytorch.load_trial_from_checkpoint_path(sys.argv[1])\n"
        "outputs = trial.predictor.eval()(torch.zeros(1, 3, 40, 50))\n"
        "print(list(outputs['seg'].shape), trial.net.state_dict()[sys.argv[2]].tolist())"
    )
    key = "branches.seg.head.output.bias"
    result = subprocess.run(
        [*FORKED_PYTHON, "-c", script, find_checkpoint(tiny_run), key],
        cwd=tmp_path,
        env=offline_environment(tmp_path),
        capture_output=True,
        text=True,
    )
    assert result.stdout.strip() == f"[1, 6, 40, 50] {weights(tiny_run)[key].tolist()}", (
        result.stderr
    )
