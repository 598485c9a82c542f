"""Reads a directory of labelled media, laid out as domain/label/{image,audio,card,speech}/*."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from omnisteer.bench.samples import Part
from omnisteer.bench.sources.files import cache_media_file, check_all
from omnisteer.bench.sources.media_types import is_sidecar
from omnisteer.bench.sources.suite import Material
from omnisteer.bench.tasks import Recipe, build_tasks
from omnisteer.bench.tasks.pools import FORMS, MEDIA_TYPE_BY_FORM, Asset
from omnisteer.errors import OmnisteerError
from omnisteer.utils.tables import format_cell, read_rows

_LAYOUT = "Lay it out as domain/label/image/* and domain/label/audio/*, such as animal/dog/image/1.jpg."
_VARIANT_COUNT = 6  # Cards, and spoken sentences, made for a label that has none.


def read_labelled_media(
    directory: Path, recipe: Recipe, seed: int, *, name: str, speech: bool, cards: bool
) -> Material:
    """Build the tasks. `cards` and `speech` synthesize those forms for the labels that lack them."""
    files = sorted(_find_files(directory), key=lambda file: file[1:])
    if not files:
        raise OmnisteerError(f"{directory} holds no labelled media. {_LAYOUT}")
    digests = check_all((Part(MEDIA_TYPE_BY_FORM[form], path), "") for path, *_, form in files)
    credits = _read_credits(directory, list(digests))
    assets: list[Asset] = []
    first_by_digest: dict[tuple[str, str], tuple[str, str]] = {}
    for path, domain, label, form in files:
        first_path, first_label = first_by_digest.setdefault((digests[path], domain), (path, label))
        if first_label != label:
            raise OmnisteerError(f"{path} and {first_path} are the same file under two labels. Remove one.")
        if first_path == path:  # A second copy adds nothing.
            assets.append(Asset(path, domain, label, form, credits.get(path, {}).get("group") or digests[path]))
    absent: dict[str, str] = {}
    for form in ["card"] * cards + ["speech"] * speech:
        existing_labels = {(asset.domain, asset.label) for asset in assets if asset.form == form}
        for domain, label in sorted({(asset.domain, asset.label) for asset in assets} - existing_labels):
            try:
                assets += [_synthesize_asset(domain, label, form, variant) for variant in range(_VARIANT_COUNT)]
            except OmnisteerError as error:
                if form == "speech":
                    raise OmnisteerError(f"{error} Or leave speech out (--no-speech).") from error
                absent[f"{domain}: cards for {label}"] = str(error)
    if "image" in recipe.media_types and all(MEDIA_TYPE_BY_FORM[asset.form] == "image" for asset in assets):
        recipe = replace(recipe, media_types=["image"])
    samples, absent_tasks = build_tasks(assets, recipe, seed)
    return Material(name, samples, absent_tasks | absent, credits)


def _list_entries(directory: Path) -> list[Path]:
    return sorted((path for path in directory.iterdir() if not path.name.startswith((".", "__"))), key=lambda p: p.name)


def _find_files(directory: Path) -> Iterator[tuple[str, str, str, str]]:
    """Each file's path, domain, label and form."""
    for domain in filter(Path.is_dir, _list_entries(directory)):
        for label in filter(Path.is_dir, _list_entries(domain)):
            for form_directory in _list_entries(label):
                form = form_directory.name.lower().removesuffix("s")
                if is_sidecar(form_directory):
                    continue
                if form not in FORMS or not form_directory.is_dir():
                    raise OmnisteerError(f"{form_directory} is not a directory called {', '.join(FORMS)}. {_LAYOUT}")
                for path in _list_entries(form_directory):
                    if not is_sidecar(path):
                        yield (
                            str(path),
                            domain.name.lower(),
                            " ".join(format_cell(label.name).replace("_", " ").split()),
                            form,
                        )


def _read_credits(directory: Path, paths: list[str]) -> dict[str, dict[str, str]]:
    """The row of CREDITS.csv for each file that has one."""
    table = next((path for path in _list_entries(directory) if path.name.lower() == "credits.csv"), None)
    if table is None:
        return {}
    paths_by_name = {format_cell(Path(path).relative_to(directory).as_posix()).casefold(): path for path in paths}
    rows, credits = read_rows(table, ["path"]), {}
    for row in rows:
        relative_path = "/".join(row.require_text("path").replace("\\", "/").split("/")[-4:])
        if path := paths_by_name.get(relative_path.casefold()):  # Rows may outlive their files.
            credits[path] = {name.lower(): row.get_text(name) for name in row if name.lower() != "path"}
    if rows and not credits:
        raise rows[0].build_error(
            f"no row names a file of this directory. Write paths such as {next(iter(paths_by_name))}."
        )
    return credits


def _synthesize_asset(domain: str, label: str, form: str, variant: int) -> Asset:
    from omnisteer.bench import synthesis

    text = synthesis.format_sentence(label, domain, variant)
    synthesize, suffix = (synthesis.draw_card, "png") if form == "card" else (synthesis.synthesize_speech, "flac")
    key = hashlib.sha256(Path(synthesis.__file__).read_bytes() + f"{variant} {text}".encode()).hexdigest()[:32]
    path = cache_media_file(f"{form}/{key}.{suffix}", lambda temporary_path: synthesize(text, temporary_path, variant))
    return Asset(str(path), domain, label, form, key)
