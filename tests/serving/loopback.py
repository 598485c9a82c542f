"""Runs the real server in a thread, on loopback."""

import threading
from contextlib import contextmanager

from omnisteer.engine.modes import create_model_context
from omnisteer.serving.access import Access
from omnisteer.serving.limits import Limits
from omnisteer.serving.model_registry import ServedModelRegistry, parse_mode
from omnisteer.serving.server import Listener, create_builtin_engine


@contextmanager
def run_server(model, processor, *, name="tiny", mode="plain", directory=None, hosts=(), **options):
    """Yields the base URL. `options` are the registry's flags and the fields of `Limits`."""
    flags = {flag: options.pop(flag) for flag in ("allow_calibration", "fixed_mode") if flag in options}
    context, limits = create_model_context(model, processor), Limits(**options)
    registry = ServedModelRegistry(
        context, name=name, default=parse_mode(mode), access=Access(directory, hosts), **flags
    )
    listener = Listener("127.0.0.1", 0)
    server = listener.create_server(create_builtin_engine(model, processor, limits), registry, limits)
    thread = threading.Thread(target=server.run, args=([listener.socket],))
    thread.start()
    try:
        yield listener.url
    finally:
        server.should_exit = True
        thread.join()
