"""``Registry``: build a rule, a filter, an attack, a metric or the like from its name.

    RULES = Registry("rule", {"krum": Krum, "bucketing": Bucketing})
    RULES.parse("bucketing(size=3)+krum")
    # [("bucketing(size=3)", Bucketing(size=3)), ("krum", Krum())]

A name is looked up among the built-ins, then as ``module:Name`` in the user's own files, and then
among installed packages' entry points. An object's *spelling* is its name and options in one
canonical form.
"""

import dataclasses
import functools
import inspect
import json
import re
import tomllib
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from pydantic import ValidationError

from fedrobust import plug_ins
from fedrobust.errors import InputError, first_line, quote, suggest

_NO_PLUG_INS = "None is installed. `pip install ./strategies` adds the usual baselines."

_QUOTED_TEXT = r""""(?:[^"\\]|\\.)*"|'[^']*'"""
_PART = re.compile(
    rf"""
    \s* (?P<name> [\w.-]+ (?: :[\w.]+ )? ) \s*                     # name, or module:Name
    (?: \( (?P<options> (?: {_QUOTED_TEXT} | [^()"'] )* ) \) )? \s*  # perhaps (options)
    (?: \+ (?! \s*\Z ) | \Z )                                      # + and more, or the end
    """,
    re.VERBOSE,
)


@dataclasses.dataclass(frozen=True)
class Registry:
    """Builds objects from text such as ``arc+bucketing(size=3)+krum``. Options are TOML values."""

    kind: str
    """What the objects are, in the singular, such as "rule"."""
    builtins: Mapping[str, Any]
    """Classes or functions by name. A class is called with the options. A function's options are
    its parameters after the first."""
    from_files: bool = False
    """Whether to allow ``module:Name``. Leave it off for anything that another member chooses."""
    passed: tuple[str, ...] = ()
    """Any further parameters of a function that fedrobust fills in, and so are not options."""

    @property
    def group(self) -> str:
        """The entry-point group that plug-ins use."""
        return f"fedrobust.{self.kind}s"

    def names(self) -> list[str]:
        """Return the names of the built-ins and of the installed plug-ins."""
        return sorted({*self.builtins, *entry_points(group=self.group).names})

    def find(self, name: str) -> Any:
        """Return the class or the function with this name."""
        if name in self.builtins:
            return self.builtins[name]
        if ":" in name and self.from_files:
            return plug_ins.load(name)
        entry_point = next(iter(entry_points(group=self.group, name=name)), None)
        if entry_point is None:
            names = self.names()
            hint = suggest(name, names) if names else _NO_PLUG_INS
            raise InputError(f"Unknown {self.kind} {quote(name)}. {hint}")
        try:
            return entry_point.load()
        except Exception as error:
            raise InputError(
                f"The {self.kind} plug-in {name!r} ({entry_point.value}) failed to load: "
                f"{first_line(error)}. Mend or reinstall it."
            ) from error

    def parse(self, text: str) -> list[tuple[str, Any]]:
        """Build each ``+``-separated part of ``text``. Return each one's spelling and object."""
        parts = []
        position = 0
        while True:
            match = _PART.match(text, position)
            if match is None:
                raise InputError(
                    f"Cannot read the {self.kind} {quote(text)}. Write name or name(option=value)."
                )
            name, options = self._name_and_options(match)
            parts.append((_spell(name, options), self._build(name, options)))
            position = match.end()
            if position == len(text):
                return parts

    def resolve(self, like: object) -> list[tuple[str, Any]]:
        """Like ``parse``, but also accept an object, or a class to call with no options."""
        value = like() if isinstance(like, type) else like
        if isinstance(value, str):
            return self.parse(value)
        if isinstance(value, functools.partial):
            self._require_known_options(self.describe(value.func), value.func, value.keywords)
        return [(self.describe(value), value)]

    def resolve_callable(self, like: object) -> tuple[str, Any]:
        """Like ``resolve``, but require exactly one callable. Return its spelling, and it."""
        parts = self.resolve(like)
        spelling, function = parts[0]
        if len(parts) > 1 or not callable(function):
            hint = suggest(spelling, self.names())
            raise InputError(f"{quote(like)} is not one {self.kind}. {hint}")
        return spelling, function

    def describe(self, thing: object) -> str:
        """Return the spelling of an object, with the dataclass fields that are not at default."""
        if isinstance(thing, functools.partial):
            return _spell(self.describe(thing.func), thing.keywords)
        builtin_names = [name for name, builtin in self.builtins.items() if type(thing) is builtin]
        if builtin_names:
            name = builtin_names[0]
        else:
            name = getattr(thing, "__name__", type(thing).__name__)

        options = {}
        if dataclasses.is_dataclass(thing):
            for field in dataclasses.fields(thing):
                value = getattr(thing, field.name)
                if value != field.default:
                    options[field.name] = value
        return _spell(name, options)

    def with_options(self, text: str, **changes: Any) -> str:
        """Return the spelling of ``text``, which names one object, with some options changed."""
        match = _PART.match(text)
        assert match is not None, "the caller has already parsed the text"
        name, options = self._name_and_options(match)
        return _spell(name, options | changes)

    def options_of(self, target: Any) -> dict[str, inspect.Parameter]:
        """Return the options of a class or a function that ``find`` has returned, by name."""
        try:
            parameters = list(inspect.signature(target).parameters.values())
        except (TypeError, ValueError):  # it is not callable, or is written in C
            return {}
        if not isinstance(target, type):
            parameters = [other for other in parameters[1:] if other.name not in self.passed]
        by_keyword = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        return {option.name: option for option in parameters if option.kind in by_keyword}

    def _name_and_options(self, part: re.Match[str]) -> tuple[str, dict[str, Any]]:
        name = part["name"]
        text = part["options"] or ""
        try:
            options = tomllib.loads("options = {" + text + "}")["options"]
        except (tomllib.TOMLDecodeError, RecursionError):
            raise InputError(
                f"Cannot read the options of the {self.kind} {name!r}: {quote(text)}. "
                f'Write them as {name}(number=2, text="in quotes").'
            ) from None
        return name, options

    def _build(self, name: str, options: dict[str, Any]) -> Any:
        """Call the named class with ``options``, or return the named function with them set."""
        target = self.find(name)
        self._require_known_options(name, target, options)
        if not isinstance(target, type):
            return self._with_options_set(name, target, options)

        try:
            return target(**options)
        except TypeError as error:
            raise InputError(
                f"The {self.kind} {name!r} cannot be made: {first_line(error)}. "
                f"Give options as {name}(option=value)."
            ) from error
        except ValidationError as error:
            problem = error.errors()[0]
            if not problem["loc"]:  # no one option: the class's own check, which pydantic wraps
                raise InputError(str(problem["ctx"]["error"])) from None
            raise InputError(
                f"The option {problem['loc'][0]!r} of the {self.kind} {name!r} is "
                f"{quote(problem['input'])}: {problem['msg']}."
            ) from None

    def _require_known_options(self, name: str, target: Any, options: Mapping[str, Any]) -> None:
        accepted = self.options_of(target)
        unknown = sorted(options.keys() - accepted)
        if unknown and not _takes_any_keyword(target):
            hint = suggest(unknown[0], accepted)
            raise InputError(f"The {self.kind} {name!r} has no option {quote(unknown[0])}. {hint}")

    def _with_options_set(self, name: str, function: Any, options: dict[str, Any]) -> Any:
        """Check a function's options as far as its signature allows, and set them."""
        for key, parameter in self.options_of(function).items():
            default = parameter.default
            if key in options:
                if isinstance(default, int | float) and not isinstance(options[key], int | float):
                    raise InputError(
                        f"The option {key!r} of the {self.kind} {name!r} is {quote(options[key])}. "
                        f"Write it like its default, {json.dumps(default)}, with no quotes."
                    )
            elif default is parameter.empty and not self.passed:  # a passed one may have any name
                raise InputError(
                    f"The {self.kind} {name!r} needs the option {key!r}. Write {name}({key}=value)."
                )
        return functools.partial(function, **options) if options else function


def _takes_any_keyword(target: object) -> bool:
    return inspect.isfunction(target) and inspect.getfullargspec(target).varkw is not None


def _spell(name: str, options: Mapping[str, Any]) -> str:
    """Write ``name(key=value, ...)``, with sorted keys."""
    if not options:
        return name
    pairs = [f"{key}={_spell_value(value)}" for key, value in sorted(options.items())]
    return f"{name}({', '.join(pairs)})"


def _spell_value(value: object) -> str:
    """A value as TOML. One that JSON cannot hold is shown as the name of its type."""
    if isinstance(value, dict):
        pairs = [f"{_spell_value(str(key))}={_spell_value(item)}" for key, item in value.items()]
        return f"{{{', '.join(pairs)}}}"
    return json.dumps(value, ensure_ascii=False, default=lambda other: type(other).__name__)
