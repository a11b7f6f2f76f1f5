"""Typed settings from TOML files and ``key=value`` overrides, with errors that name the key.

A *schema* is a subclass of ``Settings``. Each of its TOML tables is a ``Settings`` too.
Settings travel in two forms: a nested *table*, as TOML gives it (``{"lora": {"rank": 8}}``), and
flat *dotted keys*, as ``--set`` gives them (``{"lora.rank": 8}``).

Each section is declared beside the code that it sets, usually in that package's ``settings.py``.
"""

import copy
import os
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import tomli_w
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from fedrobust import files
from fedrobust.errors import InputError, quote, suggest
from fedrobust.text import decoded

MAX_BYTES = 1 << 20
_PROBLEMS_SHOWN = 10


class Settings(BaseModel):
    """A table of settings. The docstring under each field is its entry in the manual."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )


RECORDED = "recorded"
"""Marks a field that a run records for itself, as in ``Annotated[int, RECORDED]``. It is no key:
a settings file or ``--set`` cannot name it, and the manual does not list it."""

S = TypeVar("S", bound=Settings)


# Files


def read_text(path: Path, what: str, limit: int) -> str:
    """Read text as editors save it, in any common encoding and with any line endings.

    A file over ``limit`` bytes is refused, with a message that it is not ``what``.
    """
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


def read_settings(path: Path, schema: type[Settings]) -> dict[str, Any]:
    """Read a user's settings file as dotted keys. ``validate`` checks their values later."""
    keys = to_dotted_keys(read_toml(path), schema)
    for key in keys:
        _refuse_recorded(key, schema, path)
    return keys


def _toml_fix(text: str) -> str:
    """Name the likeliest cause of a TOML error. Word processors cause the first two."""
    if any(mark in text for mark in "“”‘’"):
        return 'If that line has curly quotes, type straight ones (").'
    if "\xa0" in text:
        return "If that line has a non-breaking space, type an ordinary one."
    return 'Write key = value, with text in "quotes" and paths with forward slashes.'


def write_toml(path: Path, keys: Mapping[str, Any]) -> None:
    """Write dotted keys as TOML. TOML has no null, so keys that are None are left out."""
    table = with_overrides({}, {key: value for key, value in keys.items() if value is not None})
    files.write_bytes(path, tomli_w.dumps(table).encode())


def load(
    schema: type[S],
    path: Path,
    overrides: Mapping[str, Any],
    path_keys: Sequence[str],
    default_paths: Mapping[str, str],
    resolve_inner_paths: Callable[[dict[str, Any], Path], dict[str, Any]] = lambda keys, _: keys,
) -> S:
    """Read a settings file, apply ``overrides``, and check the result.

    Args:
        path_keys: The keys whose values are paths. In the file they are relative to the file, and
            in ``overrides`` to the working folder.
        default_paths: Values for path keys that the file leaves out, relative to the file.
        resolve_inner_paths: Makes absolute any paths that are inside other values.
    """

    def resolve(keys: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        return resolve_inner_paths(with_absolute_paths(keys, path_keys, folder), folder)

    from_file = {**default_paths, **read_settings(path, schema)}
    keys = resolve(from_file, path.parent) | resolve(overrides, Path())
    return validate(schema, with_overrides({}, keys), path)


def with_absolute_paths(
    keys: Mapping[str, Any], path_keys: Iterable[str], folder: Path
) -> dict[str, Any]:
    """Copy ``keys``, and make the values of ``path_keys`` absolute, starting from ``folder``."""
    resolved = dict(keys)
    for key in path_keys:
        value = keys.get(key)
        if not isinstance(value, str | os.PathLike) or "\0" in os.fspath(value):
            continue  # `validate`, or whatever opens the path, reports it
        path = absolute_path(value, folder)
        is_on_hub = key == "model.name" and not os.path.exists(path)  # noqa: PTH110
        resolved[key] = os.fspath(value) if is_on_hub or not value else path
    return resolved


def absolute_path(path: str | os.PathLike[str], folder: Path) -> str:
    """Expand ``~`` and ``..``. Unlike ``Path.resolve``, this follows no symbolic link."""
    return os.path.abspath(folder / os.path.expanduser(path))  # noqa: PTH100, PTH111


# Dotted keys


def parse_override(text: str, schema: type[Settings]) -> tuple[str, Any]:
    """Split ``key=value``. The value is read as TOML, or else taken as a bare string."""
    key, equals, raw = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise InputError(f"--set {quote(text)} is not key=value. For example: --set rounds=4")
    _refuse_recorded(key, schema, "--set")
    try:
        value = tomllib.loads(f"value = {raw}")["value"]
    except (ValueError, RecursionError):
        return key, raw

    # In `--set data.prompt=2024`, the value is a column's name, and not a number.
    field = dict(fields(schema)).get(key)
    takes_text = field is not None and field.annotation in (str, str | None)
    if takes_text and not isinstance(value, str):
        return key, raw
    return key, value


def with_overrides(table: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the nested ``table``, and set each dotted key of ``overrides`` in it."""
    result = copy.deepcopy(dict(table))
    for key, value in overrides.items():
        *parents, leaf = key.split(".")
        section = result
        for parent in parents:
            section = section.setdefault(parent, {})
            if not isinstance(section, dict):
                raise InputError(f"Cannot set {quote(key)}: {parent!r} is not a table.")
        section[leaf] = copy.deepcopy(value)
    return result


def to_dotted_keys(table: Mapping[str, Any], schema: type[Settings]) -> dict[str, Any]:
    """Flatten a nested table to dotted keys. A value that is itself a mapping stays whole."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        section = _section(schema.model_fields.get(key))
        if section and isinstance(value, Mapping):
            for inner_key, inner_value in to_dotted_keys(value, section).items():
                flat[f"{key}.{inner_key}"] = inner_value
        else:
            flat[key] = value
    return flat


def explicit_settings(settings: Settings) -> dict[str, Any]:
    """The dotted keys that were set, and not left to their defaults."""
    return to_dotted_keys(settings.model_dump(exclude_unset=True), type(settings))


def with_settings(settings: S, keys: Mapping[str, Any], source: object) -> S:
    """Copy ``settings`` with these dotted ``keys`` set. Keys that were left out stay left out."""
    return validate(
        type(settings), with_overrides({}, explicit_settings(settings) | dict(keys)), source
    )


def fields(schema: type[Settings]) -> Iterator[tuple[str, FieldInfo]]:
    """Yield every dotted key that a user can set, with its declaration, in order."""
    for key, field in _all_fields(schema):
        if RECORDED not in field.metadata:
            yield key, field


def _all_fields(schema: type[Settings]) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in schema.model_fields.items():
        section = _section(field)
        if section:
            for inner_key, inner_field in _all_fields(section):
                yield f"{name}.{inner_key}", inner_field
        else:
            yield name, field


def _section(field: FieldInfo | None) -> type[Settings] | None:
    """The schema of a field that is a table, and None for a field that is a value."""
    if field and isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
        return field.annotation
    return None


# Checking


def validate(schema: type[S], table: Mapping[str, Any], source: object) -> S:
    """Check ``table``. The error names ``source``, and each wrong key with its fix."""
    try:
        return schema.model_validate(table)
    except ValidationError as error:
        # pydantic adds this error for a default that depends on a key which is already wrong.
        problems = [p for p in error.errors() if p["type"] != "default_factory_not_called"]
        lines = [f"{source}: {_explain(schema, problem)}" for problem in problems[:_PROBLEMS_SHOWN]]
        raise InputError("\n".join(lines)) from None


def _refuse_recorded(key: str, schema: type[Settings], source: object) -> None:
    field = dict(_all_fields(schema)).get(key)
    if field and RECORDED in field.metadata:
        raise InputError(f"{source}: {key} is not a setting. A run records it itself. Delete it.")


def _explain(schema: type[Settings], problem: Mapping[str, Any]) -> str:
    """Turn one of pydantic's errors into a sentence about a key."""
    key = ".".join(map(str, problem["loc"]))
    value = problem["input"]
    known = dict(fields(schema))
    match problem["type"]:
        case "extra_forbidden":
            return _explain_unknown_key(key, value, known)
        case "literal_error":
            choices = _choices(known[key].annotation) if key in known else []
            return f"{key} cannot be {quote(value)}. {suggest(str(value), choices)}"
        case "model_type":
            inner_keys = ", ".join(name for name in known if name.startswith(f"{key}."))
            return f"{key} is a table, not a value. Set one of: {inner_keys}."
        case "int_type" | "float_type" | "bool_type" if isinstance(value, str):
            wanted = "true or false" if problem["type"] == "bool_type" else "a number"
            return f"{key} is the text {quote(value)}. Write {wanted}, without quotes."
        case "missing":
            return f"the key {key!r} is missing. Add it."
        case "value_error":
            return str(problem["ctx"]["error"])
    return f"{key} is {quote(value)}. {problem['msg'].replace('Input should', 'It should')}."


def _choices(annotation: Any) -> list[str]:
    """The values of a ``Literal``, also where that is inside a list or is optional."""
    if get_origin(annotation) is Literal:
        return [str(value) for value in get_args(annotation)]
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def _explain_unknown_key(key: str, value: object, known: Mapping[str, FieldInfo]) -> str:
    if isinstance(value, dict) and value:  # a whole table is unknown, so name its first key
        key = f"{key}.{next(iter(value))}"
    leaf = key.rpartition(".")[2]
    in_other_tables = [name for name in known if name.rpartition(".")[2] == leaf]
    if len(in_other_tables) == 1:
        return f"unknown key {quote(key)}. Did you mean {in_other_tables[0]!r}?"
    return f"unknown key {quote(key)}. {suggest(key, known)}"
