import re
import signal
import socket
import subprocess
import sys

import openai
from click.testing import CliRunner

from omnisteer.cli import main
from tests.serving.chat_helpers import create_completion, fetch_reply, generate_expected_text
from tests.tiny import build_uncached


def test_command_serves_on_loopback_and_finishes_accepted_requests_at_sigterm(tmp_path):
    tiny = build_uncached("gemma4")
    directory = str(tiny.save(tmp_path))
    arguments = ["serve", "--model", directory, "--mode", "contrastive:alpha=2", "--port", "0"]
    with subprocess.Popen([sys.executable, "-m", "omnisteer", *arguments], stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", server.stdout.readline())[0]
            with openai.OpenAI(base_url=url, api_key="none") as client:
                assert fetch_reply(client, model=directory) == generate_expected_text(tiny, "contrastive", alpha=2)
                options = {"max_tokens": 200, "stream": True, "stream_options": {"include_usage": True}}
                with create_completion(client, model=directory, **options) as stream:
                    server.send_signal(signal.SIGTERM)
                    assert list(stream)[-1].usage.completion_tokens == 200
            assert server.wait() == 0
        finally:
            server.kill()


def test_invalid_options_are_rejected_before_load():
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        for arguments, cause in [
            (["--port", str(occupied_socket.getsockname()[1])], "Choose another --host or --port"),
            (["--mode", "louder"], "Unknown mode"),
            (["--allow-host", "localhost/pictures"], "is not a host"),
        ]:
            result = CliRunner().invoke(main, ["serve", "--model", "/no/such/model", *arguments])
            assert result.exit_code == 1 and cause in result.output
