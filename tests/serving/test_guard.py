import json
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest

from omnisteer import OmnisteerError
from omnisteer.serving.server import Listener
from tests.serving.chat_helpers import build_image_part, create_completion
from tests.tiny import make_user_turn

BODY = json.dumps({"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1})


def send_body(client, body=BODY, **headers):
    """The status, and the error's message if there is one."""
    with closing(HTTPConnection(client.base_url.host, client.base_url.port)) as connection:
        connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json", **headers})
        response = connection.getresponse()
        return response.status, json.load(response).get("error", {}).get("message")


def test_only_local_host_headers_are_accepted(start_server):
    client = start_server()
    for host in ("localhost:8000", "LOCALHOST", "127.0.0.1:1", "[::1]:8000"):
        assert send_body(client, Host=host) == (200, None)
    for host in ("site.example", "localhost.example:8000", "127.0.0.1.example", "["):
        assert send_body(client, Host=host)[0] == 403
    with pytest.raises(openai.PermissionDeniedError):
        client.models.list(extra_headers={"Host": "site.example"})


def test_only_json_is_read(start_server):
    client = start_server()
    assert send_body(client, **{"Content-Type": "application/json; charset=utf-8"}) == (200, None)
    for kind in ("text/plain", "application/x-www-form-urlencoded", "text/plain; application/json", ""):
        assert send_body(client, **{"Content-Type": kind})[0] == 415
    for body in ("", "{", "[]", "[" * 10_000, BODY.replace("Hello", "\\ud800"), BODY.replace("1}", "NaN}"), b"\xff"):
        status, message = send_body(client, body)
        assert status == 400 and "JSON" in message


def test_oversized_body_is_refused_with_or_without_content_length(start_server):
    client = start_server(max_body_mb=1)
    with pytest.raises(openai.APIStatusError, match="413.*over 1 MB"):
        create_completion(client, messages=make_user_turn(build_image_part(bytes(2**23))))
    assert send_body(client, iter([b" " * 2**20, BODY.encode()]))[0] == 413
    assert send_body(client, iter([b" " * 2**19, BODY.encode()]))[0] == 200


def test_upload_timeout_frees_capacity(start_server, monkeypatch):
    monkeypatch.setattr("omnisteer.serving.guard.UPLOAD_TIMEOUT_SECONDS", 0.5)
    client = start_server(max_queue=0, max_sequences=1)
    assert send_body(client, "{", **{"Content-Length": "100"})[0] == 408
    assert send_body(client) == (200, None)


def test_api_routes_require_key(start_server, monkeypatch):
    monkeypatch.setenv("OMNISTEER_SERVER_KEY", "right-key")
    client = start_server()
    for call in (create_completion, lambda client: client.models.list(), lambda client: client.models.retrieve("tiny")):
        with pytest.raises(openai.AuthenticationError) as error:
            call(client)
        assert error.value.code == "invalid_api_key" and "right-key" not in str(error.value)
        assert call(client.with_options(api_key="right-key"))
    assert send_body(client)[0] == send_body(client, Authorization="Bearer clé")[0] == 401


def test_empty_key_is_refused(monkeypatch):
    monkeypatch.setenv("OMNISTEER_SERVER_KEY", "")
    with pytest.raises(OmnisteerError, match="is empty"):
        Listener("127.0.0.1", 0)
