"""Typed settings from TOML files and ``key=value`` overrides, with errors that name the key."""

import copy
import os
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import tomli_w
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from fedrobust import files
from fedrobust.errors import InputError, quote, suggest
from fedrobust.text import decoded

MAX_BYTES = 1 << 20


class Settings(BaseModel):
    """A table of settings. The docstring under each field is its reference entry."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )


S = TypeVar("S", bound=Settings)


def read_text(path: Path, what: str, limit: int) -> str:
    """Read text as editors save it, in any common encoding and with any line endings."""
    try:
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(raw) > limit:
        raise InputError(f"{path} is over {limit >> 20} MiB, so it is not {what}. Check the path.")
    return decoded(raw).replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, "a settings file", MAX_BYTES)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. {_toml_fix(text)}") from None


def parse_override(text: str, schema: type[Settings]) -> tuple[str, Any]:
    """Split ``key=value``. The value is TOML where the key's type allows, else a bare string."""
    key, equals, raw = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise InputError(f"--set {quote(text)} is not key=value. For example: --set rounds=4")
    try:
        value = tomllib.loads(f"value = {raw}")["value"]
    except (ValueError, RecursionError):
        return key, raw
    field = dict(fields(schema)).get(key)
    wants_text = field is not None and field.annotation in (str, str | None)
    return key, raw if wants_text and not isinstance(value, str) else value


def overridden(table: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of ``table`` with each dotted key of ``overrides`` set."""
    result = copy.deepcopy(dict(table))
    for key, value in overrides.items():
        *parents, leaf = key.split(".")
        node = result
        for parent in parents:
            node = node.setdefault(parent, {})
            if not isinstance(node, dict):
                raise InputError(f"Cannot set {quote(key)}: {parent!r} is not a table.")
        node[leaf] = copy.deepcopy(value)
    return result


def dotted(table: Mapping[str, Any], schema: type[Settings]) -> dict[str, Any]:
    """``table`` with the schema's sections spelled out: ``{"lora.rank": 8}``."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, Mapping) and (section := _section(schema.model_fields.get(key))):
            flat |= {f"{key}.{inner}": item for inner, item in dotted(value, section).items()}
        else:
            flat[key] = value
    return flat


def given(settings: Settings) -> dict[str, Any]:
    """The keys that were set, and not left to their defaults."""
    return dotted(settings.model_dump(exclude_unset=True), type(settings))


def changed(settings: S, keys: Mapping[str, Any], source: object) -> S:
    """``settings`` with these dotted ``keys`` set. Those that were left out stay left out."""
    return validate(type(settings), overridden({}, given(settings) | dict(keys)), source)


def with_absolute_paths(
    keys: Mapping[str, Any], paths: Iterable[str], folder: Path
) -> dict[str, Any]:
    """``keys``, with those that are ``paths`` made absolute from ``folder``."""
    keys = dict(keys)
    for key in paths:
        if isinstance(value := keys.get(key), str | os.PathLike) and "\0" not in os.fspath(value):
            path = os.path.abspath(folder / os.path.expanduser(value))  # noqa: PTH100, PTH111
            on_hub = key == "model.name" and not os.path.exists(path)  # noqa: PTH110
            keys[key] = os.fspath(value) if on_hub or not value else path
    return keys


def load(
    schema: type[S],
    path: Path,
    overrides: Mapping[str, Any],
    paths: Sequence[str],
    defaults: Mapping[str, str],
    more: Callable[[dict[str, Any], Path], dict[str, Any]] = lambda keys, _: keys,
) -> S:
    """A file's ``paths`` and their ``defaults`` are relative to it, and overrides' are not.

    ``more`` does the same for paths that lie inside other values.
    """
    keys = with_absolute_paths({**defaults, **dotted(read_toml(path), schema)}, paths, path.parent)
    later = with_absolute_paths(overrides, paths, Path())
    return validate(schema, overridden({}, more(keys, path.parent) | more(later, Path())), path)


def validate(schema: type[S], table: Mapping[str, Any], source: object) -> S:
    """Check ``table``, naming ``source`` and every wrong key in the error."""
    try:
        return schema.model_validate(table)
    except ValidationError as error:
        causes = [each for each in error.errors() if each["type"] != "default_factory_not_called"]
        problems = [_explain(schema, problem) for problem in causes[:10]]
        raise InputError("\n".join(f"{source}: {problem}" for problem in problems)) from None


def fields(schema: type[Settings]) -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key of ``schema``, in order of declaration."""
    for name, field in schema.model_fields.items():
        if section := _section(field):
            yield from ((f"{name}.{key}", inner) for key, inner in fields(section))
        else:
            yield name, field


def _section(field: FieldInfo | None) -> type[Settings] | None:
    kind = field and field.annotation
    return kind if isinstance(kind, type) and issubclass(kind, Settings) else None


def _explain(schema: type[Settings], problem: Mapping[str, Any]) -> str:
    key, value = ".".join(map(str, problem["loc"])), problem["input"]
    known = dict(fields(schema))
    match problem["type"]:
        case "extra_forbidden":
            if isinstance(value, dict) and value:
                key = f"{key}.{next(iter(value))}"
            leaf = key.rpartition(".")[2]
            misplaced = [name for name in known if name.rpartition(".")[2] == leaf]
            hint = f"Did you mean {misplaced[0]!r}?" if len(misplaced) == 1 else suggest(key, known)
            return f"unknown key {quote(key)}. {hint}"
        case "literal_error":
            choices = get_args(known[key].annotation) if key in known else ()
            return f"{key} cannot be {quote(value)}. {suggest(str(value), map(str, choices))}"
        case "model_type":
            inner = ", ".join(name for name in known if name.startswith(f"{key}."))
            return f"{key} is a table, not a value. Set one of: {inner}."
        case "int_type" | "float_type" | "bool_type" if isinstance(value, str):
            wanted = "true or false" if problem["type"] == "bool_type" else "a number"
            return f"{key} is the text {quote(value)}. Write {wanted}, without quotes."
        case "missing":
            return f"the key {key!r} is missing. Add it."
        case "value_error":
            return str(problem["ctx"]["error"])
    return f"{key} is {quote(value)}. {problem['msg'].replace('Input should', 'It should')}."


def _toml_fix(text: str) -> str:
    if any(mark in text for mark in "“”‘’"):
        return 'If that line has curly quotes, type straight ones (").'
    if "\xa0" in text:
        return "If that line has a non-breaking space, type an ordinary one."
    return 'Write key = value, with text in "quotes" and paths with forward slashes.'


def write_toml(path: Path, keys: Mapping[str, Any]) -> None:
    """A file of these dotted keys. TOML has no null, so those that are None are left out."""
    table = overridden({}, {key: value for key, value in keys.items() if value is not None})
    files.write_bytes(path, tomli_w.dumps(table).encode())
