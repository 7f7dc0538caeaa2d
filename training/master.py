"""Reaching a master through Determined's SDK, with one message for each way that this fails."""

from collections.abc import Iterator
from contextlib import contextmanager

import requests
from determined.common import api
from determined.common.api import errors
from determined.experimental import client

from unite.utils.errors import RunError, TemporaryError, UserError

_FAILED_REQUEST = (errors.BadRequestException, errors.BadResponseException)
ENDED_TRIAL = (client.TrialState.COMPLETED, client.TrialState.CANCELED, client.TrialState.ERROR)


def master_address(address: str | None) -> str:
    """Return the master's full URL. Without an `address`, it is the one that `det` would use."""
    try:
        return api.canonicalize_master_url(address or api.get_default_master_url())
    except ValueError as error:
        raise UserError(f"That is no master's address: {error}. Give http://HOST:PORT.") from None


@contextmanager
def first_request(address: str, wanted: str, if_missing: str = "") -> Iterator[client.Determined]:
    """Log in as `det` does, but without asking for a password, and yield the master.

    Args:
        address: The master's full URL.
        wanted: What the block asks the master for, such as "trial 12".
        if_missing: The remedy if the master has no such thing.

    Raises:
        UserError: If there is no master, no login or no such thing.
    """
    try:
        yield client.Determined(address, password="")
    except (errors.UnauthenticatedException, errors.ForbiddenException):
        raise UserError(
            f"The master at {address} does not let you read {wanted}. Log in with "
            f"`det -m {address} user login`, or set DET_USER and DET_PASS."
        ) from None
    except requests.exceptions.SSLError:
        raise UserError(
            f"The certificate of {address} is not trusted. Set DET_MASTER_CERT_FILE to its file."
        ) from None
    except (*_FAILED_REQUEST, ValueError) as error:
        if isinstance(error, errors.NotFoundException) and wanted.split()[0] in str(error).lower():
            raise UserError(
                f"The master at {address} has no {wanted} that you may read. {if_missing}"
            ) from None
        raise TemporaryError(
            f"No Determined master answers at {address}. Give its address in the variable "
            "DET_MASTER, or with --master where the command has that."
        ) from None


@contextmanager
def later_requests(address: str) -> Iterator[None]:
    """Raise a RunError if the master fails, or the connection is lost, during the block."""
    try:
        yield
    except (*_FAILED_REQUEST, requests.RequestException) as error:
        raise RunError(
            f"The master at {address} stopped answering ({type(error).__name__}). What has been "
            "pulled is whole. Give the same command to go on."
        ) from None


def step_of(checkpoint: client.Checkpoint) -> int:
    """Return the number of batches that a checkpoint on the master has trained for."""
    return int((checkpoint.metadata or {}).get("steps_completed", 0))
