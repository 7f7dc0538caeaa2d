import re
import runpy

from tests.support.commands import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_networks_example_runs():
    example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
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


def test_links_to_headings_exist():
    for page in [ROOT / "CHANGELOG.md", *PAGES]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / (name or page)).read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{page.name}: {name}#{anchor}"


def test_the_tables_of_settings_are_the_schemas():
    for page, text in runpy.run_path(ROOT / "docs/write_settings.py")["pages"]().items():
        assert page.read_text() == text, "Run: python docs/write_settings.py"


def test_the_source_files_that_the_manual_names_exist():
    named = re.findall(r"\b[a-z]+/[\w/]+\.py\b", (ROOT / "docs/design.md").read_text())
    assert len(named) > 10
    assert [name for name in named if not (ROOT / name).is_file()] == []
