import re

from tests.support.commands import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_python_example_runs():
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
    names = {}
    exec(example[1], names)
    assert list(names["outputs"]) == ["seg", "normal"]


def test_links_and_recipes_exist():
    for page in PAGES:
        text = page.read_text()
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", text):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
        for recipe in re.findall(r"experiments/[\w/]+\.yaml", text):
            assert (ROOT / recipe).exists(), f"{page.name}: {recipe}"
