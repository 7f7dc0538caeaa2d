"""Which folder may import what."""

import ast

import pytest

from tests.support.commands import ROOT

ABOVE = {"cli", "model_def"}
FRAMEWORKS = {"yacs", "determined", "experiments"}


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("modules", ABOVE | FRAMEWORKS | {"data"}),
        ("data", ABOVE | FRAMEWORKS | {"modules"}),
        ("utils", ABOVE | {"yacs", "experiments"}),
        ("experiments", {"cli"}),
    ],
)
def test_imports_run_one_way(folder, forbidden):
    imported = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    assert not {name.partition(".")[0] for name in imported} & forbidden
    if folder in ("modules", "data"):
        assert {name for name in imported if name.startswith("utils")} == {"utils.errors"}
