"""The version of unite. A container has only the code, and no package metadata to read it from."""

VERSION = "0.4.0"
