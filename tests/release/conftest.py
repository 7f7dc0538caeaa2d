"""What the released code makes, made anew from git."""

import os
import subprocess
import sys

import pytest

from tests.support.commands import ROOT, offline_environment

FORMAT_1 = "86e7d35"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder with the release's `code`, and all that `make_artefacts.py` has it write."""
    folder = tmp_path_factory.mktemp("release")
    (folder / "code").mkdir()
    archive = subprocess.run(["git", "archive", FORMAT_1], cwd=ROOT, capture_output=True)
    if archive.returncode:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            f"needs the commit {FORMAT_1}, which a shallow clone lacks"
        )
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder / "code", check=True)
    result = subprocess.run(
        [sys.executable, ROOT / "tests/release/make_artefacts.py"],
        cwd=folder,
        env=offline_environment(folder)
        | {"PYTHONPATH": f"{folder}/code:{os.environ['PYTHONPATH']}"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return folder
