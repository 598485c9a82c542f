"""Authentication, the Host check and the limits on a request's body."""

import asyncio
import ipaddress
import secrets
from urllib.parse import urlsplit

from fastapi import Request

from omnisteer.serving.errors import ApiError
from omnisteer.serving.limits import Limits

KEY_VARIABLE = "OMNISTEER_SERVER_KEY"
UPLOAD_TIMEOUT_SECONDS = 60


def check_caller(request: Request, *, key: str | None, local_names: set[str] | None) -> None:
    """With `local_names`, only they and loopback addresses may be the Host, which keeps web pages out."""
    if local_names is not None and not _is_local(request.headers.get("host", ""), local_names):
        raise ApiError("This server answers only as localhost. Use that name.", status=403, code="not_allowed")
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if key and not (scheme.lower() == "bearer" and secrets.compare_digest(token.encode(), key.encode())):
        raise ApiError(f"Wrong API key. Send the server's {KEY_VARIABLE}.", status=401, code="invalid_api_key")


async def read_body(request: Request, limits: Limits) -> bytes:
    """The JSON body of `request`, within `limits` and the upload timeout."""
    # A web page can post any other type to any address, without the browser asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("Send the body with Content-Type: application/json.", status=415)
    declared_length, body = int(request.headers.get("content-length", 0)), bytearray()
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if max(declared_length, len(body)) > limits.max_body_bytes:
                    raise ApiError(
                        f"The body is over {limits.max_body_mb} MB. Send less, or raise the server's --max-body-mb.",
                        status=413,
                    )
    except TimeoutError:
        raise ApiError(
            f"The body did not arrive within {UPLOAD_TIMEOUT_SECONDS} s. Send it again.", status=408
        ) from None
    return bytes(body)


def _is_local(authority: str, names: set[str]) -> bool:
    try:
        host = urlsplit(f"//{authority}").hostname or ""
        return host in names or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
