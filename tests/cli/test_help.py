import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

from omnisteer.cli import main


def test_command_list_has_complete_summaries():
    output = " ".join(CliRunner().invoke(main, ["--help"], terminal_width=60).output.split())
    for name, command in main.commands.items():
        summary = command.callback.__doc__.partition("\n\n")[0]
        assert f"{name} {' '.join(summary.split())}" in output


@pytest.mark.parametrize("name", ["", *main.commands])
def test_help_has_examples_that_parse(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "first").mkdir(parents=True)
    (tmp_path / "media").mkdir()
    for file_name in ("sheet.csv", "my_method.py"):
        (tmp_path / file_name).touch()
    examples = CliRunner().invoke(main, [*name.split(), "--help"]).output.partition("Examples:")[2].strip().splitlines()
    assert examples
    for example in examples:
        program, command, *arguments = shlex.split(example)
        assert (program, command) == ("omnisteer", name or command)
        main.commands[command].make_context(command, arguments)


def test_help_imports_no_heavy_library():
    program = "import sys, omnisteer.cli; assert not {'torch', 'matplotlib', 'pandas'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True)
