import os
import shutil

import pytest
import torch
from hypothesis import settings

from tests.support.commands import ROOT, TINY, unite

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def tmp_path(tmp_path):
    """A checkpoint takes hundreds of megabytes, so none outlives its test."""
    yield tmp_path
    shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture(scope="session")
def shared():
    """Reference data that may not be redistributed, in a folder beside the clone."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        if os.environ.get("CI") == "true":
            pytest.fail(f"{folder} is missing")
        pytest.skip(f"needs the reference data in {folder}")
    return folder


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """A finished two-epoch run on rooms. Tests must not change it."""
    run = tmp_path_factory.mktemp("tiny") / "run"
    unite("train", ROOT / "const.yaml", "--out", run, "--epochs", 2, *TINY)
    yield run
    shutil.rmtree(run)
