"""The GPU path's logic, on a CPU."""

import json
import os
import shutil
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch.torch_version import TorchVersion
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import old_driver
from tests.support.commands import (
    CONST,
    ROOT,
    TINY,
    assert_same_update,
    assert_same_weights,
    figures,
    history,
    metrics,
    rewound,
    sets,
    unite,
    variant,
    weights,
)
from unite.model_def import UNITETrial
from unite.modules.speed import Speed
from unite.storage.checkpoint import read_tensors
from unite.storage.run_folder import RunFolder
from unite.storage.selection import find_checkpoint
from unite.training.optimiser import OPTIMISERS

PAUSED = "min_checkpoint_period: {batches: 1}\noptimizations: {aggregation_frequency: 2}"


@pytest.mark.parametrize(
    ("capability", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)]
)
def test_the_precision_follows_the_card(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert Speed().precision_on(torch.device("cuda")).dtype == dtype
    assert Speed("float32").precision_on(torch.device("cuda")) == Speed().precision_on(
        torch.device("cpu")
    )


@pytest.mark.skipif(
    torch.__version__ < "2.9", reason="half precision on a CPU is meant for a recent torch"
)
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.slow("float16")
def test_half_precision_tracks_float32_and_resumes_exactly(tmp_path, precision):
    experiment = variant(tmp_path, "min_checkpoint_period: {epochs: 1}", PAUSED)
    options = ["--epochs", 2, *TINY, "--set", "MAX_GRAD_NORM=5"]
    unite("train", experiment, "--out", tmp_path / "full", *options)
    run = rewound(experiment, tmp_path, 3, *options, "--set", f"SPEED.PRECISION={precision}")
    unite("train", experiment, "--out", run, "--resume")
    assert_same_weights(run, tmp_path / "whole")
    assert 0 < abs(history(run)[0]["loss"] / history(tmp_path / "full")[0]["loss"] - 1) < 0.1
    state = read_tensors(find_checkpoint(run) / "state_dict.pth")
    assert bool(state["callbacks"]["pending"]["scaler"]) == (precision == "float16")
    full = figures(unite("evaluate", run, "--set", "SPEED.PRECISION=float32", "--json").stdout)
    assert full["validation_loss"] == pytest.approx(metrics(run)["validation_loss"], rel=0.05)


@pytest.mark.parametrize("optimiser", ["SGD", "AdamW", "Muon"])
def test_the_memory_format_may_change_on_resume(tmp_path, optimiser):
    """As it does between a CPU and a GPU. The optimiser's state has to follow the weights."""
    experiment = variant(tmp_path, "min_checkpoint_period: {epochs: 1}", PAUSED)
    plain = {"OPTIMIZER": optimiser, "TRAIN.DROPOUT": False, "SCHEDULER": "Poly", "BASE_LR": 1e-4}
    run = rewound(experiment, tmp_path, 3, "--batches", 4, *TINY, *sets(plain))
    start = RunFolder(tmp_path / "whole").complete_checkpoints()[3]
    unite(
        "train", experiment, "--out", run, "--resume", "--set", "SPEED.MEMORY_FORMAT=channels_last"
    )
    assert_same_update(run, tmp_path / "whole", start, within=0.02)


@pytest.mark.parametrize("weighting", ["fixed", "uncertainty", "dwa", "geometric"])
def test_a_step_reads_no_value_back(tmp_path, monkeypatch, weighting):
    """Each of these operations would make the host wait for a GPU."""
    seen, train_batch = set(), UNITETrial.train_batch

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.add(operation.overloadpacket.__name__)
            return operation(*args, **kwargs or {})

    def watched(*arguments, **named):
        with Watch():
            return train_batch(*arguments, **named)

    monkeypatch.setattr(UNITETrial, "train_batch", watched)
    more = {"MTL.WEIGHTING": weighting, "MAX_GRAD_NORM": 1, "MTL.TASKS": "[seg, normal, depth]"}
    unite("train", CONST, "--out", tmp_path, "--batches", 4, *TINY, *sets(more))
    assert "convolution_backward" in seen
    assert not seen & {
        "_local_scalar_dense",
        "nonzero",
        "masked_select",
        "index",
        "bincount",
        "equal",
    }


@pytest.mark.skipif(torch.__version__ < "2.9", reason="compiling is meant for a recent torch")
@pytest.mark.slow
def test_inductor_trains_as_eager_torch_does_alone_and_on_two_slots(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")  # plain C++ compiles far sooner
    monkeypatch.setattr(config.cpp, "vec_isa_ok", False)
    plain = {"TRAIN.DROPOUT": False, "SCHEDULER": "Poly", "BASE_LR": 1e-5, "MODEL.FROZEN_STAGES": 4}
    train = ["train", CONST, "--batches", 2, *TINY, *sets(plain | {"ROOMS.N_VAL": 2})]
    unite(*train, "--out", tmp_path / "start", "--set", "BASE_LR=0")
    for slots in (1, 2):
        eager, compiled = tmp_path / f"eager-{slots}", tmp_path / f"compiled-{slots}"
        options = ["--slots", slots, "--batch-size", 2 * slots]
        unite(*train, *options, "--out", eager)
        torch._dynamo.reset()
        counters.clear()
        unite(*train, *options, "--out", compiled, "--set", "SPEED.COMPILE=true")
        assert (counters["stats"]["unique_graphs"], counters["graph_break"]) == (1, {})
        assert_same_update(compiled, eager, tmp_path / "start", within=0.01)
        assert history(compiled)[0] == pytest.approx(history(eager)[0], abs=1e-3)
        torch.testing.assert_close(weights(compiled), weights(eager), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("version", "fused"), [("2.3.0a0", None), ("2.4.1", None), ("2.5.0", True)]
)
def test_optimisers_are_fused_only_where_that_works(monkeypatch, version, fused):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    for name in ("SGD", "AdamW"):
        monkeypatch.setattr(torch.optim, name, optimiser := Mock())
        OPTIMISERS[name]([], 0.9)
        assert optimiser.call_args.kwargs.get("fused") is fused


@pytest.mark.skipif(not torch.version.cuda, reason="needs a torch that is built for CUDA")
def test_a_driver_that_is_too_old_gives_one_warning_and_a_run_on_the_cpu(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    shutil.rmtree(find_checkpoint(run))
    script = f"{old_driver.PRELUDE}\nfrom unite.cli.main import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", script, "train", CONST, "--out", run, "--resume"],
        cwd=ROOT,
        env=os.environ | old_driver.variables(tmp_path, os.environ["PATH"]),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    (warning,) = (line for line in result.stderr.splitlines() if "driver" in line)
    assert "NVIDIA driver 470.57.02: The NVIDIA driver on your system is too old" in warning
    assert_same_weights(run, tiny_run)


@pytest.mark.skipif(torch.__version__ < "2.4", reason="its FLOP counter fails on out=")
@pytest.mark.slow
def test_the_benchmark_runs_without_determined(tmp_path):
    script = "import sys, runpy; sys.modules.update(determined=None, yacs=None)\n"
    script += "runpy.run_module('benchmarks', run_name='__main__')"
    options = ["--only", "flops", "--json", tmp_path / "bench.json"]
    table = subprocess.check_output([sys.executable, "-c", script, *options], cwd=ROOT, text=True)
    assert "| R50V3P forward | plain | 415.0 GFLOP |" in table
    assert json.loads((tmp_path / "bench.json").read_text())["rows"][1]["ratio"] > 1.29
