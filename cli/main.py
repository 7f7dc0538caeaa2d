"""The command's entry point, and its exit statuses."""

import sys
from typing import Any

import click

from .check import check
from .compare import compare
from .console import console_log
from .evaluate import evaluate
from .export import export
from .init import init
from .predict import predict
from .report import report
from .score import score
from .train import train
from .trial_folder import ARGUMENTS


class _Mistake(click.ClickException):
    exit_code = 2


class _Group(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[ARGUMENTS] = list(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with console_log():
                return super().invoke(ctx)
        except Exception as error:
            errors = sys.modules.get("utils.errors")  # of whichever trial folder was chosen
            if errors and isinstance(error, errors.UserError):
                raise _Mistake(str(error)) from None
            if errors and isinstance(error, errors.RunError):
                raise click.ClickException(str(error)) from None
            raise


@click.group(
    "unite",
    cls=_Group,
    commands=[init, check, train, evaluate, score, predict, export, report, compare],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="unite")
def main() -> None:
    """Train one model to segment images and predict their surface normals and depth."""
