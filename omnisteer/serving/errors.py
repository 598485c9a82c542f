"""Errors in the format that OpenAI's clients expect."""

import logging
from typing import Any

import torch

from omnisteer.errors import OmnisteerError

CLIENT_DISCONNECTED = 499  # nginx's status. It appears only in the log and the metrics.


class ApiError(OmnisteerError):
    """An error with its HTTP `status`, and the request's `param` at fault."""

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def to_dict(self) -> dict[str, Any]:
        error_type = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": self.code}}


def convert_error(error: Exception) -> ApiError:
    """What the client is told of `error`. An unexpected error is logged, and its details are not sent."""
    if isinstance(error, OmnisteerError):
        return error if isinstance(error, ApiError) else ApiError(str(error))
    if isinstance(error, torch.OutOfMemoryError):
        return ApiError("The server ran out of memory. Send a shorter prompt, or ask for fewer tokens.", status=413)
    logging.getLogger(__name__).error("A request failed.", exc_info=error)
    return ApiError("The request failed. The server's log has the cause.", status=500)
