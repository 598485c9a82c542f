"""Parameter types for output paths, which are checked when the command line is parsed."""

from pathlib import Path
from typing import Any

import click

from omnisteer.errors import OmnisteerError
from omnisteer.utils.files import check_writable


class _OutputPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = Path(value).expanduser()
        if path.is_dir() and not self.dir_okay:
            raise OmnisteerError(f"{path} is a directory. Give --out the path of a file.")
        if path.is_file() and not self.file_okay:
            raise OmnisteerError(f"{path} is a file. Give --out the path of a directory.")
        check_writable(path)
        return path


OUTPUT_DIRECTORY = _OutputPath(file_okay=False)
OUTPUT_FILE = _OutputPath(dir_okay=False)
