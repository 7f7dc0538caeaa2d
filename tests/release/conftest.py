"""What the released code makes, made anew from git."""

import fcntl
import os
import shutil
import subprocess

import pytest

from tests.support.commands import FORKED_PYTHON, ROOT, offline_environment

COMMITS = {1: "86e7d35", 2: "3a996fc", 3: "bcc8297"}  # by format


def make(version, folder):
    """Fill `folder` with a release's `code`, and all that `make_format_N.py` has it write."""
    (folder / "code").mkdir(parents=True)
    archive = subprocess.run(["git", "archive", COMMITS[version]], cwd=ROOT, capture_output=True)
    if archive.returncode:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            f"needs the commit {COMMITS[version]}, which a shallow clone lacks"
        )
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder / "code", check=True)
    result = subprocess.run(
        [*FORKED_PYTHON, ROOT / f"tests/release/make_format_{version}.py"],
        cwd=folder,
        env=offline_environment(folder)
        | {"PYTHONPATH": f"{folder}/code:{os.environ['PYTHONPATH']}"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="session")
def made_by(tmp_path_factory):
    """Gives the folder of a format's release, which is made once for all of pytest's workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def folder_of(version):
        folder = root / f"format-{version}"
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "done").exists():
                shutil.rmtree(folder, ignore_errors=True)
                make(version, folder)
                (folder / "done").touch()
        return folder

    return folder_of


@pytest.fixture(scope="session")
def release(made_by):
    return made_by(1)


@pytest.fixture(scope="session")
def latest_release(made_by):
    return made_by(max(COMMITS))
