"""Reaching a master through Determined's SDK, with one message for each way that this fails."""

from collections.abc import Iterator
from contextlib import contextmanager

import requests
from determined.common import api
from determined.common.api import errors
from determined.experimental import client

from unite.utils.errors import RunError, UserError

_FAILED_REQUEST = (errors.BadRequestException, errors.BadResponseException)


def master_address(address: str | None) -> str:
    """Return the master's full URL. Without an `address`, it is the one that `det` would use."""
    try:
        return api.canonicalize_master_url(address or api.get_default_master_url())
    except ValueError as error:
        raise UserError(f"That is no master's address: {error}. Give http://HOST:PORT.") from None


@contextmanager
def open_experiment(address: str, number: int) -> Iterator[client.Experiment]:
    """Log in as `det` does, but without asking for a password, and yield the experiment.

    Raises:
        UserError: If there is no master, no login or no such experiment.
        RunError: If the master fails or the connection is lost later on.
    """
    try:
        experiment = client.Determined(address, password="").get_experiment(number)
    except (errors.UnauthenticatedException, errors.ForbiddenException):
        raise UserError(
            f"The master at {address} does not let you read experiment {number}. Log in with "
            f"`det -m {address} user login`, or set DET_USER and DET_PASS."
        ) from None
    except requests.exceptions.SSLError:
        raise UserError(
            f"The certificate of {address} is not trusted. Set DET_MASTER_CERT_FILE to its file."
        ) from None
    except (*_FAILED_REQUEST, ValueError) as error:
        if isinstance(error, errors.NotFoundException) and "experiment" in str(error).lower():
            raise UserError(
                f"The master at {address} has no experiment {number} that you may read. "
                "`det experiment list` shows the numbers."
            ) from None
        raise UserError(
            f"No Determined master answers at {address}. Give its address with --master, or in "
            "the variable DET_MASTER."
        ) from None
    try:
        yield experiment
    except (*_FAILED_REQUEST, requests.RequestException) as error:
        raise RunError(
            f"The master at {address} stopped answering ({type(error).__name__}). What has been "
            "pulled is whole. Give the same command to go on."
        ) from None
