"""What the user says about measuring. It changes the rows, and makes no model another one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from unite.measuring.units import Units
from unite.measuring.zones import Zones
from unite.utils.isolation import cached_for_the_call

# These are the keys of the settings that measuring reads.
SETTINGS = (
    *("PIXEL_SIZE", "CAMERA", "LABELS.ORIENTATION"),
    *("LABELS.DEPTH_UNIT", "LABELS.DEPTH_RANGE", "TASKS.depth.UNIT", "TASKS.depth.RANGE"),
)

_units = cached_for_the_call(Units)  # which says each thing only once
_zones = cached_for_the_call(Zones)


@dataclass(frozen=True)
class Options:
    """These are the options of one command that measures.

    Attributes:
        settings: The values of those `SETTINGS` that are stated.
        trained_with: The PIXEL_SIZE that the model has stored, which is only mentioned.
        zones_file: The file of polygons that get rows of their own, if there is one.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    trained_with: str = ""
    zones_file: Path | None = None

    def with_defaults(self, values: Mapping[str, Any]) -> "Options":
        """Return these options, with the settings that they leave out taken from `values`."""
        defaults = {key: values[key] for key in SETTINGS if values.get(key)}
        return replace(self, settings=defaults | dict(self.settings))

    def for_model(self, values: Mapping[str, Any], record: Mapping[str, Any]) -> "Options":
        """Return these options with the defaults of a loaded model's settings and record."""
        trained_with = record["settings"].get("PIXEL_SIZE", "")
        return replace(self.with_defaults(values), trained_with=trained_with)

    @property
    def units(self) -> Units:
        return _units(self.settings.get("PIXEL_SIZE", ""), self.trained_with)

    @property
    def zones(self) -> Zones | None:
        return _zones(self.zones_file) if self.zones_file else None

    @property
    def version(self) -> object:
        """Return plain values that differ whenever the same masks would give other rows."""
        zones = [("zones", self.zones.digest)] if self.zones else []
        return sorted(self.settings.items()) + zones
