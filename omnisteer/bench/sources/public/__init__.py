"""Public benchmarks. Each module here is one: `HUB` is its hub id, if it has one, and `read` yields its samples."""

import importlib
import pkgutil

from omnisteer.bench.sources.release import Release, resolve_origin
from omnisteer.bench.sources.suite import Material
from omnisteer.bench.sources.table import Columns
from omnisteer.bench.tasks import Recipe
from omnisteer.errors import OmnisteerError
from omnisteer.utils.tables import normalize_column_name

BENCHMARKS = tuple(module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__))


def find_benchmark(name: str) -> str | None:
    """Return the benchmark that matches `name`, ignoring case and separators, or None."""
    return next(
        (benchmark for benchmark in BENCHMARKS if normalize_column_name(benchmark) == normalize_column_name(name)), None
    )


def read_benchmark(name: str, origin: str, columns: Columns, recipe: Recipe) -> Material:
    """Read the benchmark `name` from `origin`, a path or a hub id, or from its own hub id if `origin` is empty."""
    loader = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    if not (origin := origin or loader.HUB):
        raise OmnisteerError(f"{name} is not on the hub. Download it, and pass its directory as {name}:DIRECTORY.")
    column_mapping = {
        expected: actual if isinstance(actual, str) else ",".join(actual) for expected, actual in columns.items()
    }
    release = Release(origin, resolve_origin(origin), column_mapping, recipe)
    return Material(name, list(loader.read(release)), release.absent)
