"""Runs the Python blocks of Markdown pages: by default README.md and docs/*.md.

A page's blocks run in order in one namespace, in a temporary working directory. All pages share one pocket model.
A block on the line after `<!-- not run: REASON -->` is only compiled.

Usage: python scripts/run_doc_snippets.py [PAGE]...
"""

import functools
import re
import socket
import sys
import textwrap
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import omnisteer
from omnisteer.bench.sources import BUNDLED
from omnisteer.cli import main as cli
from omnisteer.models.pocket import load_pocket

ROOT = Path(__file__).resolve().parents[1]
DOCUMENTED_ADDRESS, DOCUMENTED_RUN = "127.0.0.1:8000", "runs/first"
SERVER_TIMEOUT_SECONDS = 300
_BLOCK = re.compile(r"(?P<skip><!-- not run: .+ -->\s*)?^ *```python\n(?P<code>(?s:.*?))^ *```$", re.MULTILINE)


def iter_blocks(text: str) -> Iterator[tuple[str, bool]]:
    """Each block's code, padded so that tracebacks give the page's line numbers, and whether to run it."""
    for match in _BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, match.start("code"))
        yield padding + textwrap.dedent(match["code"]), not match["skip"]


@functools.cache
def start_server() -> str:
    """Run `omnisteer serve` on a free loopback port until the process exits, and return its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    thread = threading.Thread(target=cli, args=(["serve", "--mode=balanced", f"--port={port}"],), daemon=True)
    thread.start()
    deadline = time.monotonic() + SERVER_TIMEOUT_SECONDS
    while thread.is_alive() and time.monotonic() < deadline:
        with suppress(ConnectionRefusedError), socket.create_connection((host, port)):
            return f"{host}:{port}"
        time.sleep(0.1)
    raise RuntimeError("omnisteer serve did not start.")


def build_readme_namespace() -> dict[str, Any]:
    """The variables that the README's opening block takes from the reader's program."""
    model, processor = omnisteer.load("pocket")
    content = [
        {"type": "image", "image": BUNDLED / "animal/dog/card/000.png"},
        {"type": "audio", "audio": BUNDLED / "animal/cat/speech/000.ogg"},
        {"type": "text", "text": "What do you hear? Answer with one word."},
    ]
    inputs = omnisteer.prepare(processor, [{"role": "user", "content": content}])
    return {"omnisteer": omnisteer, "model": model, "processor": processor, "inputs": inputs}


def run_page(page: Path) -> None:
    with TemporaryDirectory() as directory, chdir(directory):
        Path("omnisteer").mkdir()  # Pages name the bundled media by their path in a clone.
        Path("omnisteer/assets").symlink_to(BUNDLED.parent)
        namespace = {"__name__": "__main__", **(build_readme_namespace() if page.name == "README.md" else {})}
        for code, should_run in iter_blocks(page.read_text(encoding="utf-8")):
            if should_run and DOCUMENTED_ADDRESS in code:
                code = code.replace(DOCUMENTED_ADDRESS, start_server())
            if should_run and DOCUMENTED_RUN in code and not Path(DOCUMENTED_RUN).exists():
                omnisteer.evaluate(*omnisteer.load("pocket"), limit=4, out=DOCUMENTED_RUN, progress=False)
            compiled = compile(code, page, "exec")
            if should_run:
                exec(compiled, namespace)


def main(arguments: list[str]) -> int:
    pages = [Path(argument).resolve() for argument in arguments]
    failed_pages = []
    with patch("omnisteer.models.loading.load_pocket", functools.cache(load_pocket)):
        for page in pages or [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
            print(f"== {page.name}", flush=True)
            try:
                run_page(page)
            except Exception:
                traceback.print_exc()
                failed_pages.append(page.name)
    print(f"Failed: {', '.join(failed_pages)}" if failed_pages else "All pages passed.")
    return int(bool(failed_pages))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
