"""The command's entry point, and its exit statuses."""

from inspect import signature
from typing import Any

import click

import unite
from unite.cli.commands import COMMANDS
from unite.utils.logs import console_log
from unite.utils.memory import own_the_process
from unite.utils.version import VERSION


class _Mistake(click.ClickException):
    exit_code = 2


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        own_the_process()
        try:
            with console_log(always=True):
                return super().invoke(ctx)
        except unite.UserError as error:
            raise _Mistake(str(error)) from None
        except unite.RunError as error:
            raise click.ClickException(str(error)) from None


def _defaults(command: str) -> dict[str, Any]:
    """Return the defaults of a command's options, which are those of its public function."""
    parameters = signature(getattr(unite, command)).parameters.values()
    return {p.name: p.default for p in parameters if isinstance(p.default, int | str)}


@click.group(
    "unite",
    cls=_Group,
    commands=COMMANDS,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "default_map": {command.name: _defaults(str(command.name)) for command in COMMANDS},
    },
)
@click.version_option(VERSION, prog_name="unite")
def main() -> None:
    """Train one model to segment images and predict their normals, depth and edges."""
