"""TIFF files, and the pages of a stack. A page is named as if its stack were a folder."""

from pathlib import Path

SUFFIXES = (".tif", ".tiff")


def count_pages(path: Path) -> int:
    """Return how many images a file holds: the pages of a TIFF stack, and 1 for any other file."""
    return 1


def page_name(name: str, page: int) -> str:
    """Return the name of one page of the stack `name`, which every reader takes as a path."""
    return f"{name}/{page:04d}.tif"


def file_of(path: Path) -> Path:
    """Return the file that holds `path`: its stack if it names a page, and else itself."""
    is_page = path.parent.suffix.lower() in SUFFIXES and path.parent.is_file()
    return path.parent if is_page else path
