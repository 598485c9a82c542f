"""The socket, and uvicorn on it."""

import copy
import ipaddress
import os
import socket
from typing import Any

import uvicorn

from omnisteer.engine.admission import BatchLimits
from omnisteer.engine.base import BaseEngine
from omnisteer.engine.steering import create_engine
from omnisteer.errors import OmnisteerError
from omnisteer.serving.app import create_app
from omnisteer.serving.guard import KEY_VARIABLE
from omnisteer.serving.limits import Limits
from omnisteer.serving.model_registry import ServedModelRegistry


class Listener:
    """Created before the model loads, so that a port in use or a bad key is reported at once."""

    def __init__(self, host: str, port: int) -> None:
        self.key = os.getenv(KEY_VARIABLE)
        if self.key is not None and not (self.key and all("!" <= character <= "~" for character in self.key)):
            raise OmnisteerError(f"{KEY_VARIABLE} is empty, or holds a space or a non-ASCII character. Set it again.")
        is_ipv6 = ":" in host
        try:
            self.socket = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
        except OSError as error:
            raise OmnisteerError(f"Cannot listen: {error.strerror}. Choose another --host or --port.") from error
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Each token is sent at once.
        address, port = self.socket.getsockname()[:2]
        self.is_local = ipaddress.ip_address(address).is_loopback
        self.url = f"http://{f'[{address}]' if is_ipv6 else address}:{port}/v1"
        self._host = host.lower()

    def create_server(self, engine: BaseEngine, registry: ServedModelRegistry, limits: Limits) -> uvicorn.Server:
        """Start it with `.run([listener.socket])`. When it is told to exit, it first finishes the accepted requests."""
        local_names = {"localhost", self._host} if self.is_local else None
        app = create_app(engine, registry, limits, key=self.key, local_names=local_names)
        return uvicorn.Server(uvicorn.Config(app, ws="none", lifespan="on", access_log=False, log_config=None))


def create_builtin_engine(model: Any, processor: Any, limits: Limits) -> BaseEngine:
    """The engine on `model`. It copies `processor`, whose tokenizer a calibration may use in another thread."""
    engine = create_engine(model, copy.deepcopy(processor), BatchLimits(limits.max_sequences, limits.max_batch_tokens))
    engine.enable_persistent_caches()
    return engine
