"""Every address here is a server that the test starts on loopback."""

import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from omnisteer import OmnisteerError
from omnisteer.serving.access import Access
from tests.serving.chat_helpers import build_image_part, encode_png, fetch_reply
from tests.tiny import QUESTION, make_user_turn


@pytest.fixture
def start_site():
    """Serves an image at /, a large file at /big and a redirect at /to/URL. Returns the host and its log."""
    with ExitStack() as stack:

        def start():
            requested_paths = []

            class Handler(BaseHTTPRequestHandler):
                def do_GET(self):
                    requested_paths.append(self.path)
                    self.send_response(302 if self.path.startswith("/to/") else 404 if self.path == "/gone" else 200)
                    self.send_header("Location", self.path.removeprefix("/to/"))
                    self.end_headers()
                    self.wfile.write(bytes(2**20 + 1) if self.path == "/big" else encode_png())

            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, args=(0.02,)).start()
            stack.callback(server.shutdown)
            return f"127.0.0.1:{server.server_port}", requested_paths

        yield start


def fetch_image_reply(client, source):
    return fetch_reply(client, messages=make_user_turn(build_image_part(source), QUESTION))


def test_files_and_urls_are_refused_by_default(start_server, start_site, tmp_path):
    client, (host, requested_paths) = start_server(), start_site()
    (path := tmp_path / "a.png").write_bytes(encode_png())
    for reference in (str(path), path.as_uri(), f"http://{host}/"):
        with pytest.raises(openai.PermissionDeniedError, match="start it with --allow-"):
            fetch_image_reply(client, reference)
        for part_type in ("audio_url", "video_url"):
            with pytest.raises(openai.PermissionDeniedError, match="start it with --allow-"):
                fetch_reply(
                    client, messages=make_user_turn({"type": part_type, part_type: {"url": reference}}, QUESTION)
                )
    assert not requested_paths


def test_only_files_inside_allowed_directory_are_read(start_server, tmp_path):
    (directory := tmp_path / "open").mkdir()
    (sibling := tmp_path / "open-not").mkdir()
    for path in (directory / "a b.png", sibling / "a.png"):
        path.write_bytes(encode_png())
    (directory / "link.png").symlink_to(sibling / "a.png")
    (directory / "loop.png").symlink_to("loop.png")
    (tmp_path / "alias").symlink_to(directory)
    client = start_server(directory=tmp_path / "alias")
    for reference in ("a b.png", str(directory / "a b.png"), (directory / "a b.png").as_uri()):
        assert fetch_image_reply(client, reference) == fetch_image_reply(client, encode_png())
    for reference in (str(sibling / "a.png"), "../open-not/a.png", "link.png", "loop.png", "none.png", ".", "a\0"):
        with pytest.raises(openai.PermissionDeniedError, match="is not a file in the directory"):
            fetch_image_reply(client, reference)


def test_only_allowed_host_is_fetched(start_server, start_site):
    (host, _), (other, requested_paths) = start_site(), start_site()
    client = start_server(hosts=[host], max_body_mb=1)
    for url in (f"http://{host}/", f"http://{host}/to/http://{host}/"):
        assert fetch_image_reply(client, url) == fetch_image_reply(client, encode_png())
    for url in (f"http://{other}/", f"http://{host}/to/http://{other}/", f"http://{host}@{other}/"):
        with pytest.raises(openai.PermissionDeniedError, match="does not fetch"):
            fetch_image_reply(client, url)
    with pytest.raises(openai.PermissionDeniedError):
        fetch_image_reply(start_server(hosts=["127.0.0.1"]), f"http://{other}/")  # A bare name is for the default port.
    assert not requested_paths
    with pytest.raises(openai.BadRequestError, match="Cannot fetch.*404"):
        fetch_image_reply(client, f"http://{host}/gone")
    with pytest.raises(openai.APIStatusError, match="413.*--max-body-mb"):
        fetch_image_reply(client, f"http://{host}/big")


def test_host_passed_as_url_is_refused():
    with pytest.raises(OmnisteerError, match="is not a host"):
        Access(hosts=["http://localhost/"])
