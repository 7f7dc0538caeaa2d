"""Read an image from wherever it comes: a file, a TIFF's page, a video's frame or an array."""

from unite.data.sources.georeference import Georeference
from unite.data.sources.opening import as_source, source_at, sources_in
from unite.data.sources.source import ArraySource, FileSource, Header, Pixels, Size, Source, Window

__all__ = [
    "ArraySource",
    "FileSource",
    "Georeference",
    "Header",
    "Pixels",
    "Size",
    "Source",
    "Window",
    "as_source",
    "source_at",
    "sources_in",
]
