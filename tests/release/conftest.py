"""What the released code makes, made anew from git."""

import os
import subprocess
import sys

import pytest

from tests.support.commands import ROOT, offline_environment

COMMITS = {1: "86e7d35", 2: "3a996fc"}  # by format


def made_by(version, folder):
    """Fill `folder` with a release's `code`, and all that `make_format_N.py` has it write."""
    (folder / "code").mkdir()
    archive = subprocess.run(["git", "archive", COMMITS[version]], cwd=ROOT, capture_output=True)
    if archive.returncode:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            f"needs the commit {COMMITS[version]}, which a shallow clone lacks"
        )
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder / "code", check=True)
    result = subprocess.run(
        [sys.executable, ROOT / f"tests/release/make_format_{version}.py"],
        cwd=folder,
        env=offline_environment(folder)
        | {"PYTHONPATH": f"{folder}/code:{os.environ['PYTHONPATH']}"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return made_by(1, tmp_path_factory.mktemp("format-1"))


@pytest.fixture(scope="session")
def latest_release(tmp_path_factory):
    return made_by(2, tmp_path_factory.mktemp("format-2"))
