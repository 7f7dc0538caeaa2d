"""End a failed trial with one line, which tells the master whether to restart it.

A master restarts every failed trial, unless a line of its log matches a log policy whose action is
`cancel_retries`. The recipes have such a policy for `MISTAKE`, and one for a diverged trial.
"""

import errno
import re
import sys
from collections.abc import Mapping
from types import TracebackType
from typing import Any

from determined.errors import InvalidExperimentException

from unite.utils.errors import RunError, TemporaryError, UserError

MISTAKE = "Mistake in the experiment:"
_POLICY = f"{{name: Mistake, pattern: '{MISTAKE}', action: cancel_retries}}"
# What a file on a network drive raises while the drive is out of reach.
_LOST_DRIVE = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTDOWN)


def report_plainly(config: Mapping[str, Any]) -> None:
    """From now on, end this process with one line and no traceback if a known error is uncaught.

    Args:
        config: The experiment's config, whose log policies say what the master will do.
    """
    print_traceback = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
        if isinstance(error, UserError | RunError | InvalidExperimentException):
            print(describe(error, config), file=sys.stderr, flush=True)
        else:
            print_traceback(kind, error, at)

    sys.excepthook = report


def describe(error: BaseException, config: Mapping[str, Any]) -> str:
    """Return the log line for `error`, which starts with `MISTAKE` if no restart can mend it."""
    if isinstance(error, RunError) or _may_pass(error):
        return f"Error: {error}"
    line = f"{MISTAKE} {error}"
    if not is_final(config, line):
        line += f"\nThe master will restart this trial in vain. Add to log_policies: {_POLICY}"
    return line


def is_final(config: Mapping[str, Any], line: str) -> bool:
    """Return whether the master would not restart a trial that logs `line` and fails."""
    return config.get("max_restarts") == 0 or any(
        re.search(policy["pattern"], line)
        for policy in config.get("log_policies") or ()
        if policy.get("pattern") and "cancel_retries" in str(policy.get("action"))
    )


def _may_pass(error: BaseException | None) -> bool:
    """Return whether a lost connection or drive caused `error`."""
    while error is not None:
        if isinstance(error, TemporaryError | ConnectionError | TimeoutError):
            return True
        if isinstance(error, OSError) and error.errno in _LOST_DRIVE:
            return True
        error = error.__context__
    return False
