"""Loads directories, tables, stored sets and public benchmarks as validated suites of samples."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from omnisteer.bench.samples import Sample
from omnisteer.bench.sources.labelled_media import read_labelled_media
from omnisteer.bench.sources.public import BENCHMARKS, find_benchmark, read_benchmark
from omnisteer.bench.sources.stored import INDEX_FILE_NAME, read_stored, save_suite
from omnisteer.bench.sources.suite import Material, Suite, make_suite
from omnisteer.bench.sources.table import Columns, read_dataset, read_table
from omnisteer.bench.tasks import DEFAULT_TASKS, ORDERS, Recipe
from omnisteer.errors import OmnisteerError
from omnisteer.modalities import MODALITIES, MODALITY_OF

__all__ = ["BENCHMARKS", "BUNDLED", "Suite", "load_samples", "save_suite"]

BUNDLED = Path(__file__).parents[2] / "assets" / "bench"


def load_samples(
    data: Any = "bundled",
    *,
    columns: Columns | None = None,
    seed: int = 0,
    limit: int | None = None,
    tasks: Sequence[str] | Mapping[str, int] | None = None,
    size: float = 1.0,
    orders: Sequence[str] | None = None,
    instructions: Sequence[str] | None = None,
    speech: bool = False,
    cards: bool = True,
    modalities: Collection[str] | None = None,
) -> Suite:
    """Read `data`, and check every media file, before any model is loaded.

    `data` is "bundled", a directory of labelled media, a stored set, a table file, a `datasets.Dataset`, a public
    benchmark as NAME or NAME:path-or-hub-id, a list of samples, or a suite.

    `columns` maps roles such as "question" to a table's columns. `limit` keeps at most that many samples, in whole
    groups and with the tasks in proportion; a larger limit keeps all that a smaller one does. `tasks` chooses tasks.

    For labelled media, `tasks` may also map names to counts, `size` multiplies the counts, conflicts are asked in
    each of `orders` (or "all") and under each of `instructions`, and `speech` has a speech engine say the labels.
    `cards=False` draws no card for a label that has none.
    `modalities`, such as {"vision", "text"}, builds them for a model that takes only those.
    """
    if limit is not None and limit < 1:
        raise OmnisteerError(f"limit must be 1 or more, not {limit}.")
    tasks = [tasks] if isinstance(tasks, str) else tasks
    orders, instructions = ([value] if isinstance(value, str) else value for value in (orders, instructions))
    recipe = Recipe(
        size=size,
        orders=ORDERS if "all" in (orders or ()) else tuple(orders or Recipe.orders),
        instructions=tuple(instructions or Recipe.instructions),
    )
    arguments = {
        "columns": columns,
        "size": size != 1,
        "orders": orders,
        "instructions": instructions,
        "speech": speech,
        "cards": not cards,
        "modalities": modalities,
    }
    arguments["task counts"] = isinstance(tasks, Mapping)

    def check_arguments(source_type: str, *supported: str) -> None:
        if unsupported := [option for option, value in arguments.items() if value and option not in supported]:
            raise OmnisteerError(f"{unsupported[0].capitalize()} cannot be set for {source_type}. Leave that out.")

    if isinstance(data, str | os.PathLike):
        name, _, origin = os.fspath(data).partition(":")
        path = BUNDLED if data == "bundled" else Path(data).expanduser().absolute()
        benchmark = find_benchmark(name) if isinstance(data, str) else None
        if benchmark and not (path / INDEX_FILE_NAME).is_file():
            check_arguments(benchmark, "columns", *(("orders", "instructions") if benchmark == "tri-pvp" else ()))
            material = read_benchmark(benchmark, origin or (name if path.is_dir() else ""), columns or {}, recipe)
        elif (path / INDEX_FILE_NAME).is_file():
            check_arguments("a stored set")
            material = read_stored(path)
        elif path.is_dir():
            check_arguments("a directory of labelled media", *arguments.keys() - {"columns"})
            name = "bundled" if data == "bundled" else path.resolve().name
            recipe = replace(recipe, tasks=tasks or DEFAULT_TASKS)
            read = partial(read_labelled_media, path, seed=seed, name=name, speech=speech, cards=cards)
            return _build_labelled_suite(read, recipe, bool(tasks), limit, seed, modalities)
        elif path.exists():
            check_arguments("a table", "columns")
            material = read_table(path, columns or {})
        else:
            raise OmnisteerError(
                f"{data} does not exist. Pass 'bundled', a directory, a table, or one of: {', '.join(BENCHMARKS)}."
            )
    elif hasattr(data, "with_format") and hasattr(data, "features"):
        check_arguments("a Dataset", "columns")
        material = read_dataset(data, columns or {})
    elif isinstance(data, Suite):
        check_arguments("a suite")
        material = Material(data.name, data.samples, data.absent, data.credits)
    elif isinstance(data, Sequence) and all(isinstance(sample, Sample) for sample in data):
        check_arguments("a list of samples")
        material = Material("samples", data)
    else:
        raise OmnisteerError(
            f"Samples cannot be read from a {type(data).__name__}. Give a path, a list of Sample objects, "
            "or one split of a datasets.Dataset."
        )
    return make_suite(_select_tasks(material, tasks) if tasks else material, limit, seed)


def _build_labelled_suite(
    read: Callable[[Recipe], Material],
    recipe: Recipe,
    has_named_tasks: bool,
    limit: int | None,
    seed: int,
    modalities: Collection[str] | None,
) -> Suite:
    rebuild = partial(_build_labelled_suite, read, recipe, has_named_tasks, limit, seed)
    if modalities is not None:
        media_types = [media_type for media_type in recipe.media_types if MODALITY_OF[media_type] in modalities]
        if not media_types or set(modalities) - set(MODALITIES):
            raise OmnisteerError(f"modalities must be among {MODALITIES} and hold vision or audio, not {modalities!r}.")
        recipe = replace(recipe, media_types=media_types)
        for task in recipe.tasks if has_named_tasks else ():
            if missing := recipe.find_missing_media_types(task):
                raise OmnisteerError(f"The task {task!r} needs {missing[0]}, which the model does not take. Omit it.")
    return replace(make_suite(read(recipe), limit, seed), rebuild=rebuild)


def _select_tasks(material: Material, tasks: Sequence[str] | Mapping[str, int]) -> Material:
    available = dict.fromkeys(sample.task for sample in material.samples)
    if unknown := [task for task in tasks if task not in available]:
        raise OmnisteerError(f"{material.name} has no task {unknown[0]!r}. It has: {', '.join(available)}.")
    return replace(material, samples=[sample for sample in material.samples if sample.task in tasks])
