"""The files and URLs that a request may name: none, unless the operator has listed them."""

import base64
import re
import time
from collections.abc import Collection
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener, url2pathname

from omnisteer.errors import OmnisteerError
from omnisteer.serving.errors import ApiError

FETCH_TIMEOUT_SECONDS = 20
_HOST = re.compile(r"([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class Access:
    """`hosts` are written `name` for the default port, and `name:port` for any other."""

    def __init__(self, directory: Path | None = None, hosts: Collection[str] = ()) -> None:
        self._directory = None if directory is None else directory.resolve()
        self._hosts = {host.lower() for host in hosts}
        for host in self._hosts:
            if not _HOST.fullmatch(host):
                raise OmnisteerError(f"{host!r} is not a host. Write it as example.org or example.org:8443.")

    def read(self, reference: str, max_bytes: int) -> bytes:
        """The bytes of a data URL, an HTTP URL or a file, up to `max_bytes`."""
        scheme = reference[:8].partition(":")[0].lower()
        if scheme == "data":
            header, _, data = reference.partition(",")
            if not header.lower().endswith(";base64"):
                raise ApiError("Write a data URL as data:MEDIA_TYPE;base64,DATA.")
            content = decode_base64(data)
        elif scheme in _DEFAULT_PORTS:
            content = self._fetch(reference, max_bytes)
        else:
            with self.resolve_path(reference).open("rb") as file:
                content = file.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise ApiError("The request's media are larger than --max-body-mb allows. Send less.", status=413)
        return content

    def resolve_path(self, reference: str) -> Path:
        """A file in the directory. One message serves for all others, so that it does not tell which exist."""
        if self._directory is None:
            raise _build_forbidden_error(
                "This server reads no local files. Send media as base64, or start it with --allow-folder."
            )
        if reference.startswith("file:///"):
            reference = url2pathname(reference.removeprefix("file://"))
        try:
            path = (self._directory / reference).resolve(strict=True)
            if path.is_relative_to(self._directory) and path.is_file():
                return path
        except OSError, ValueError, RuntimeError:  # Missing, with a null byte in its name, or a loop of links.
            pass
        raise _build_forbidden_error(f"{reference!r:.100} is not a file in the directory that --allow-folder names.")

    def check_url(self, url: str) -> None:
        parts = urlsplit(url)
        port = _DEFAULT_PORTS.get(parts.scheme)
        # The whole authority is compared, so that no user info or unusual spelling can hide another host in it.
        if port is None or parts.netloc.lower().removesuffix(port) not in {h.removesuffix(port) for h in self._hosts}:
            raise _build_forbidden_error(
                f"This server does not fetch from {parts.netloc!r:.100}. Send the data, or start it with --allow-host."
            )

    def _fetch(self, url: str, max_bytes: int) -> bytes:
        deadline, content = time.monotonic() + FETCH_TIMEOUT_SECONDS, bytearray()
        try:
            self.check_url(url)
            with build_opener(_CheckedRedirects(self)).open(url, timeout=FETCH_TIMEOUT_SECONDS) as response:
                while len(content) <= max_bytes and (chunk := response.read1(2**16)):
                    content += chunk
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"it took over {FETCH_TIMEOUT_SECONDS} s")
        except ApiError:
            raise
        except (OSError, HTTPException, ValueError) as error:
            raise ApiError(f"Cannot fetch {url!r:.100}: {error}. Send a data URL.") from None
        return bytes(content)


def decode_base64(data: str) -> bytes:
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise ApiError("The data is not base64. Encode the file's bytes with base64.b64encode.") from None


class _CheckedRedirects(HTTPRedirectHandler):
    def __init__(self, access: Access) -> None:
        self._access = access

    def redirect_request(self, req: Request, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Request | None:
        fp.close()  # Or urllib would read the redirect's body, however long.
        self._access.check_url(newurl)
        return super().redirect_request(req, fp, code, msg, headers, newurl)


def _build_forbidden_error(message: str) -> ApiError:
    return ApiError(message, status=403, code="not_allowed")
