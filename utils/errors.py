"""The errors that the command line reports without a traceback."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class UserError(ValueError):
    """A mistake in a setting, a path or a file. The message names it and gives the remedy.

    `result` holds what the function had found or done by then, if its docstring says so.
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class TemporaryError(UserError):
    """A server could not be reached. The same input may work later, so a master tries again."""


class RunError(RuntimeError):
    """A run that cannot go on, for a known reason that is no mistake in its input.

    `result` is as in `UserError`.
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class Diverged(RunError):
    """A loss or a weight is no longer a finite number."""


def unknown(what: str, name: object, valid: Iterable[str]) -> UserError:
    """Return the error for an unknown `name`, with the nearest valid names, or all if few."""
    by_lower = {choice.lower(): choice for choice in valid}
    near = [by_lower[n] for n in get_close_matches(str(name).lower(), by_lower, cutoff=0.5)]
    message = f"{what} {name!r} is unknown."
    if near:
        message += f" Did you mean {' or '.join(near)}?"
    if len(by_lower) <= 20 or not near:
        message += f" Choose from: {', '.join(by_lower.values())}."
    return UserError(message)
