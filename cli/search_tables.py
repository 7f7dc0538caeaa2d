"""The terminal's table for a search."""

from collections.abc import Mapping
from typing import Any

from unite.cli.tables import in_columns


def search_table(search: Mapping[str, Any]) -> str:
    """Format what search.json holds: the trials, their cost, and the settings that mattered."""
    from unite.searching.outcome import table_rows

    lines = [in_columns(table_rows(search))]
    lines += ["", *(f"Trial {r['trial']}: {r['reason']}" for r in search["trials"] if r["reason"])]
    lines.append(
        f"Scored on {search['scored_on']}. It took {search['steps']:,} steps, where every trial in "
        f"full would take {search['steps_in_full']:,}."
    )
    if shares := [f"{key} {share:.0%}" for key, share in search["importance"].items()]:
        lines.append(f"What mattered: {', '.join(shares)}.")
    return "\n".join(lines)
