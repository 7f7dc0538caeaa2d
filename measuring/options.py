"""What the user says about measuring. It changes the rows, and makes no model another one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

SETTINGS = ("PIXEL_SIZE",)  # the keys of the settings that measuring reads


@dataclass(frozen=True)
class Options:
    """These are the options of one command that measures.

    Attributes:
        settings: The values of those `SETTINGS` that are stated.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)

    def with_defaults(self, values: Mapping[str, Any]) -> "Options":
        """Return these options, with the settings that they leave out taken from `values`."""
        defaults = {key: values[key] for key in SETTINGS if values.get(key)}
        return replace(self, settings=defaults | dict(self.settings))

    @property
    def version(self) -> object:
        """Return plain values that differ whenever the same masks would give other rows."""
        return sorted(self.settings.items())
