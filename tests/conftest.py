import os
import sys
import tempfile

import pytest
import torch
from hypothesis import settings

from tests.support import browsers, shortcuts
from tests.support.commands import CONST, ROOT, TINY, unite
from tests.support.startup import forking
from tests.support.stub_master import StubMaster
from unite.utils.parts import KIND, PARTS, plugged_in

# The cores go to pytest's workers. Bit-exact results need one thread count in every process.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

os.environ["PYTHONPATH"] = str(ROOT / "tests/support/startup")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # else each process compiles unite anew

# These tests expect a CPU's exact results. `make gpu-check` runs tests/gpu without this file.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _fork_server(request):
    if request.config.getoption("--all") or sys.platform != "linux":
        yield
        return
    with tempfile.TemporaryDirectory() as folder, forking.serving(folder):
        yield


@pytest.fixture(scope="session", autouse=True)
def _shortcuts(request):
    with pytest.MonkeyPatch.context() as patch:
        if not request.config.getoption("--all"):
            shortcuts.apply(patch)
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_plugins():
    """Forgets the parts that the test registers, and gives a function that does so at once."""

    kinds = dict(PARTS[KIND])  # of which a plug-in may replace some

    def forget():
        PARTS[KIND].update(kinds)
        for role, table in PARTS.items():
            for name in plugged_in([role]):
                del table[name]

    yield forget
    forget()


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
    with shortcuts.runs_in_full():
        unite("train", CONST, "--out", run, "--epochs", 2, *TINY)
    return run


@pytest.fixture
def runs_in_full():
    """For a test that reads the code in its runs' checkpoints, or their samples.png."""
    with shortcuts.runs_in_full():
        yield


@pytest.fixture
def master(tmp_path):
    with StubMaster(tmp_path) as stub:
        yield stub


@pytest.fixture
def page():
    with browsers.chromium() as browser:
        yield browser.new_page()


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--master", help="a real master for tests/cluster/test_any_master.py")
    parser.addoption("--mount", help="a writable folder that its agents have at the same path")


def _is_slow(item):
    """`slow` marks a whole test, or with arguments the cases whose ids start with one of them."""
    case = item.name.partition("[")[2]
    return any(not mark.args or case.startswith(mark.args) for mark in item.iter_markers("slow"))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=list(filter(_is_slow, items)))
        items[:] = [item for item in items if not _is_slow(item)]
