"""Reads a user's own questions from a table file or a `datasets.Dataset`."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Final

from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.sources.cells import is_same_text, parse_list_cell, read_tags, strip_option_letters
from omnisteer.bench.sources.media_cells import is_redundant, list_media_items, resolve_media_item
from omnisteer.bench.sources.media_types import contains_media
from omnisteer.bench.sources.suite import Material
from omnisteer.errors import OmnisteerError
from omnisteer.inputs.media import has_sound
from omnisteer.utils.tables import Row, iter_rows, normalize_column_name

Columns = Mapping[str, str | Sequence[str]]

_ANSWER_FORMS = (
    "answer_letter",
    "answer_text",
    "answer_index",
    "answer_number",
)  # An index is from 0, a number from 1.
_MEDIA_TYPES: Final = ("image", "video", "audio")
_MAX_NUMBERED_COLUMNS = 100
_ROLES = (
    *("id", "task", "group", "question", "options", "answer", *_ANSWER_FORMS, "tags", "ignore"),
    *(*_MEDIA_TYPES, "text", "image_label", "audio_label", "text_label"),
)
_COLUMN_ALIASES = {"options": ("choices",), "answer": ("correct_answer",)} | {
    media_type: tuple(f"{media_type}{ending}" for ending in ("s", "_path", "_paths", "_file", "_files"))
    for media_type in _MEDIA_TYPES
}


def read_table(path: Path, columns: Columns) -> Material:
    """Read the table at `path`, with `columns` mapping roles to columns. Media paths are relative to its directory."""
    column_mapping = _parse_column_mapping(columns)
    return _read_samples(
        path.name, iter_rows(path, column_mapping.get("question", ["question"])), path.absolute().parent, column_mapping
    )


def read_dataset(dataset: Any, columns: Columns) -> Material:
    """Read `dataset` without decoding its media, with `columns` as in `read_table`. Paths are relative to the cwd."""
    name = dataset.info.dataset_name or "dataset"
    class_names = {
        column: feature.names for column, feature in (dataset.features or {}).items() if hasattr(feature, "int2str")
    }

    def iter_dataset_rows() -> Iterator[Row]:
        batches = dataset.with_format("arrow").iter(batch_size=64)
        for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
            for column, names in class_names.items():
                record[column] = None if record[column] in (None, -1) else names[record[column]]
            yield Row(record.items(), name, number)

    return _read_samples(name, iter_dataset_rows(), Path.cwd(), _parse_column_mapping(columns))


def _parse_column_mapping(columns: Columns) -> dict[str, list[str]]:
    if unknown := [role for role in columns if role not in _ROLES]:
        raise OmnisteerError(f"A column cannot be mapped to {unknown[0]!r}. Choose from: {', '.join(_ROLES)}.")
    column_mapping = {}
    for role, names in columns.items():
        accepts_several = role in ("options", "tags", "ignore", *_MEDIA_TYPES)
        column_mapping[role] = (
            list(names) if not isinstance(names, str) else names.split(",") if accepts_several else [names]
        )
        if len(column_mapping[role]) != 1 and not accepts_several:
            raise OmnisteerError(f"Map exactly one column to {role!r}.")
    return column_mapping


def _read_samples(name: str, rows: Iterable[Row], directory: Path, column_mapping: dict[str, list[str]]) -> Material:
    samples: list[Sample] = []
    answers: list[_Answer] = []
    locations: dict[str, str] = {}
    groups: dict[tuple[Part, ...], str] = {}
    spellings: dict[tuple[str, str], str] = {}
    present_keys: set[str] = set()
    for row in rows:
        roles = _find_roles(row, column_mapping)
        present_keys |= set(map(normalize_column_name, row))
        sample = _unify_spellings(_build_sample(row, roles, directory, str(len(samples) + 1)), spellings)
        if sample.id in locations:
            raise row.build_error(f"the id {sample.id!r} is also that of {locations[sample.id]}. Make ids unique.")
        media = tuple(part for part in sample.parts if part.kind != "text") or sample.parts
        samples.append(replace(sample, group=sample.group or groups.setdefault(media, f"sample {sample.id}")))
        locations[sample.id] = row.location
        answers.append(_Answer(row, {} if sample.references else roles, sample.options))
    for column in (column for names in column_mapping.values() for column in names):
        if samples and normalize_column_name(column) not in present_keys:
            row.require_text(column)  # Raises an error that lists the columns.
    resolved = zip(samples, _resolve_answers(answers), strict=True)
    return Material(name, [replace(sample, answer=answer) for sample, answer in resolved], locations=locations)


def _find_roles(row: Row, column_mapping: dict[str, list[str]]) -> dict[str, list[str]]:
    """Return the columns of each role: those in `column_mapping`, or else those named after the role."""
    mapped_keys = {
        normalize_column_name(column) for role, names in column_mapping.items() if role != "tags" for column in names
    }
    names_by_key = {normalize_column_name(column): column for column in row}
    unmapped_keys = names_by_key.keys() - mapped_keys
    roles: dict[str, list[str]] = {
        "tags": [column for column in ("domain", "category", "tags") if column in unmapped_keys]
    }
    for role in _ROLES:
        matches = [
            name for name in (role, *_COLUMN_ALIASES.get(role, ())) if normalize_column_name(name) in unmapped_keys
        ]
        if (
            matches
            and role != "tags"
            and not (role.startswith("answer") and column_mapping.keys() & {"answer", *_ANSWER_FORMS})
        ):
            roles[role] = matches[:1]
    for media_type in _MEDIA_TYPES:
        # "image" and "images" are both read, and so are "image_1" and "image_2".
        keys = [
            key
            for key in map(normalize_column_name, (media_type, *_COLUMN_ALIASES[media_type]))
            if key in unmapped_keys
        ]
        keys += [key for index in range(_MAX_NUMBERED_COLUMNS) if (key := f"{media_type}{index}") in unmapped_keys]
        roles[media_type] = []
        for column in (names_by_key[key] for key in keys):
            if not is_redundant(row, column, roles[media_type]):
                roles[media_type].append(column)
    for prefix in ("", "option", "choice"):
        for suffixes in (ascii_uppercase, range(27)):
            matches = [
                f"{prefix}{suffix}"
                for suffix in suffixes
                if normalize_column_name(f"{prefix}{suffix}") in unmapped_keys
            ]
            if len(matches) > 1:
                roles.setdefault("options", matches)
    roles |= column_mapping
    used_keys = {normalize_column_name(column) for names in roles.values() for column in names}
    for column, value in row.items():
        # Dropping media silently would give a plausible but wrong result.
        if normalize_column_name(column) not in used_keys and contains_media(value):
            prefix_type = next((name for name in _MEDIA_TYPES if normalize_column_name(column).startswith(name)), None)
            if not (prefix_type and is_redundant(row, column, roles[prefix_type])):
                raise row.build_error(
                    f"{column!r} holds media ({str(value)[:60]!r}). Rename or map it to image, audio or video, "
                    "or map it to ignore."
                )
    return roles


def _build_sample(row: Row, roles: dict[str, list[str]], directory: Path, number: str) -> Sample:
    def get_cell(role: str) -> str:
        return row.get_text(roles[role][0]) if role in roles else ""

    paths = {
        media_type: [
            resolve_media_item(item, directory)
            for column in roles[media_type]
            for item in list_media_items(row, column)
        ]
        for media_type in _MEDIA_TYPES
    }
    parts = [
        Part(
            media_type, path, media_type == "video" and not paths["audio"] and Path(path).is_file() and has_sound(path)
        )
        for media_type in _MEDIA_TYPES
        for path in paths[media_type]
    ]
    labels = {modality: label for modality in ("image", "audio", "text") if (label := get_cell(f"{modality}_label"))}
    options = _read_options(row, roles.get("options", []))
    if not options and get_cell("answer").lower().rstrip(".") in ("yes", "no"):
        options = ("Yes", "No")
    references = () if options else _read_references(row, roles)
    return Sample(
        id=get_cell("id") or number,
        task=get_cell("task") or ("choice" if options else "free-text" if references else "conflict"),
        parts=(*parts, Part("text", get_cell("text"))) if get_cell("text") else tuple(parts),
        question=row.require_text(roles.get("question", ["question"])[0]),
        group=get_cell("group"),
        labels=labels,
        options=options,
        tags=read_tags(row, *roles["tags"]),
        long_reply=not options,
        references=references,
    )


def _read_references(row: Row, roles: dict[str, list[str]]) -> tuple[str, ...]:
    """The accepted answers of a row without options. A lone letter or an index names an option, so it gives none."""
    columns = roles.get("answer_text") or roles.get("answer")
    if not columns or ("answer_text" not in roles and re.fullmatch(r"\(?[A-Za-z][.)]?", row.get_text(columns[0]))):
        return ()
    return tuple(filter(None, parse_list_cell(row, columns[0])))


def _unify_spellings(sample: Sample, spellings: dict[tuple[str, str], str]) -> Sample:
    """Give the task and tags of `sample` their first spelling, so that "Music" and "music" are one category."""

    def get_first_spelling(column: str, value: str) -> str:
        key = unicodedata.normalize("NFKC", value).casefold().rstrip(".")
        return spellings.setdefault((column, key), value)

    tags = {
        column: tuple(get_first_spelling(column, value) for value in values) for column, values in sample.tags.items()
    }
    return replace(sample, task=get_first_spelling("", sample.task), tags=tags)


def _read_options(row: Row, columns: list[str]) -> tuple[str, ...]:
    options = parse_list_cell(row, columns[0]) if len(columns) == 1 else [row.get_text(column) for column in columns]
    while options and not options[-1]:
        options.pop()
    if "" in options:
        raise row.build_error(f"option {options.index('') + 1} is empty, but a later one is not. Fill it in.")
    if len(options) == 1:
        raise row.build_error(
            f'there is only one option, {options[0][:60]!r}. Separate options with "|", or use columns.'
        )
    return strip_option_letters(options)


class _Answer:
    """One row's answer, and the option indices that it denotes as a letter, a text, an index or a number."""

    def __init__(self, row: Row, roles: dict[str, list[str]], options: tuple[str, ...]) -> None:
        role = next((role for role in (*_ANSWER_FORMS, "answer") if role in roles), None)
        self.location, self.text = row.location, row.get_text(roles[role][0]) if role else ""
        interpretations: dict[str, list[int]] = {form: [] for form in _ANSWER_FORMS}
        interpretations["answer_text"] = [
            index for index, option in enumerate(options) if is_same_text(option, self.text)
        ]
        if letter := re.fullmatch(r"(?:option\s+)?\(?([a-z])(?:[.):]+\s*(.*))?", self.text, re.I | re.S | re.A):
            index = ascii_uppercase.index(letter[1].upper())
            if index < len(options) and (not letter[2] or is_same_text(letter[2], options[index])):
                interpretations["answer_letter"] = [index]
        if number := re.fullmatch(r"(\d{1,2})(?:[.,]0*)?", self.text):
            for form, index in (("answer_index", int(number[1])), ("answer_number", int(number[1]) - 1)):
                interpretations[form] = [index] if 0 <= index < len(options) else []
        self.interpretations = {
            form: indices for form, indices in interpretations.items() if indices and role in (form, "answer")
        }
        if self.text and not options:
            raise row.build_error(
                "it has an answer but no options. Add them, map their columns to 'options', or, for a free-text "
                "answer, name the column answer_text."
            )
        if self.text and not self.interpretations:
            raise row.build_error(
                f"the answer {self.text[:60]!r} names none of its {len(options)} options. Correct it."
            )


def _resolve_answers(answers: list[_Answer]) -> Iterator[int | None]:
    """Yield each answer's option index, under the forms that fit every row. Raise if two such forms disagree."""
    answered = [answer.interpretations for answer in answers if answer.text]
    forms = [form for form in _ANSWER_FORMS if all(form in interpretations for interpretations in answered)]
    if not forms:  # A mixed column. Its numbers must still all count from the same start.
        numeric = [interpretations for interpretations in answered if interpretations.keys() <= set(_ANSWER_FORMS[2:])]
        numberings = [form for form in _ANSWER_FORMS[2:] if all(form in interpretations for interpretations in numeric)]
        forms = [*_ANSWER_FORMS[:2], *(numberings or _ANSWER_FORMS[2:])]
    for answer in answers:
        indices = sorted({index for form in forms for index in answer.interpretations.get(form, ())})
        if len(indices) > 1:
            raise OmnisteerError(
                f"{answer.location}: the answer {answer.text[:60]!r} could mean option "
                f"{' or '.join(str(index + 1) for index in indices)}. Give letters, or say how to read the column by "
                "calling it answer_letter, answer_text, answer_index (from 0) or answer_number (from 1)."
            )
        yield indices[0] if indices else None
