"""Load a user's own code, such as a rule, by the name ``module:Name``, and hash its source.

A name may come from another member or from a stored run, so it is not trusted. It can reach only
what is defined in a file on ``PYTHONPATH`` or ``FEDROBUST_PLUGINS``, and nothing in Python itself
or in an installed library. Installed plug-ins have entry points instead: see ``registry.py``.
"""

import ast
import hashlib
import importlib
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from fedrobust.errors import InputError, first_line, quote

FOLDERS_VARIABLE = "FEDROBUST_PLUGINS"
"""The environment variable that lists more folders to search, in the form of ``PATH``."""


def search_in(*folders: Path) -> None:
    """Search these folders for plug-ins first, in this process and in those that it starts.

    This changes the environment, so only the command line calls it, and never the library.
    """
    all_folders = [*map(os.path.abspath, folders), *_plug_in_folders()]
    os.environ[FOLDERS_VARIABLE] = os.pathsep.join(dict.fromkeys(all_folders))


def load(name: str) -> Any:
    """Import and return the object that ``module:Name`` names, or raise ``InputError``."""
    module, _, attributes = name.partition(":")
    top_module = _top_level(module)
    _require_users_own(top_module, name)
    if not PathFinder.find_spec(top_module):
        for folder in _plug_in_folders():
            if PathFinder.find_spec(top_module, [folder]):
                sys.path.append(folder)
                break

    try:
        plug_in = importlib.import_module(module)
        for attribute in attributes.split("."):
            plug_in = getattr(plug_in, attribute)
    except Exception as error:
        raise InputError(f"{quote(name)} failed to load: {first_line(error)}. Mend it.") from error
    # Otherwise "mine:os.system" would reach whatever the user's module has imported.
    if _defining_module(plug_in) != top_module:
        raise InputError(f"{quote(name)} is not defined in {top_module}. Name something that is.")
    return plug_in


def source_hash(thing: object) -> str:
    """Hash the file or package that defines ``thing``, and the files beside it that it imports.

    The constants in the loaded code are hashed too, since a file may have been edited after it was
    imported.
    """
    digest = hashlib.sha256()
    module = sys.modules.get(_defining_module(thing))
    package_folders = getattr(module, "__path__", None)
    module_file = getattr(module, "__file__", None) or ""
    for location in package_folders or [module_file]:
        for path in _source_files(Path(location), seen=set()):
            digest.update(path.read_bytes())

    function = thing if inspect.isfunction(thing) else type(thing).__call__
    constants = function.__code__.co_consts if inspect.isfunction(function) else ()
    literals = [constant for constant in constants if isinstance(constant, int | float | str)]
    digest.update(repr(literals).encode())
    return digest.hexdigest()


def _plug_in_folders() -> list[str]:
    return [folder for folder in os.environ.get(FOLDERS_VARIABLE, "").split(os.pathsep) if folder]


def _require_users_own(top_module: str, name: str) -> None:
    """Without importing it, refuse a module that is missing, or is not the user's own."""
    importlib.invalidate_caches()
    spec = PathFinder.find_spec(top_module, [*sys.path, *_plug_in_folders()])
    if spec is None:
        locations = []
    elif spec.origin:
        locations = [spec.origin]
    else:  # a package with no __init__.py
        locations = list(spec.submodule_search_locations or ())
    if not locations:
        raise InputError(
            f"Cannot find {top_module}.py for {quote(name)}. Put it in the working folder or "
            f"beside the scenario, or name its folder in {FOLDERS_VARIABLE}."
        )
    is_reserved = top_module == "fedrobust" or top_module in sys.stdlib_module_names
    if is_reserved or any(_is_installed(Path(location)) for location in locations):
        raise InputError(
            f"{quote(name)} is in an installed library. Give its entry point's name, or rename "
            f"your own {top_module}.py."
        )


def _source_files(location: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield each file of a module or package, followed by the neighbours that the file imports.

    The imports of an installed library are not followed.
    """
    is_package = location.name and location.is_dir()
    paths = sorted(location.rglob("*.py")) if is_package else [location]
    for path in paths:
        if path in seen or not path.is_file():
            continue
        seen.add(path)
        yield path
        if _is_installed(path):
            continue
        for name in _imported_modules(path):
            if name != "fedrobust":
                yield from _source_files(location.with_name(name), seen)
                yield from _source_files(location.with_name(f"{name}.py"), seen)


def _imported_modules(path: Path) -> Iterator[str]:
    """Yield the top-level name of each module that a file imports."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # a package may hold a broken file that is never imported
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield _top_level(alias.name)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield _top_level(node.module)


def _defining_module(thing: object) -> str:
    """Return the top-level module that defines a function, a class, or an object's class."""
    module = getattr(thing, "__module__", None) or type(thing).__module__
    return _top_level(str(module))


def _top_level(module: str) -> str:
    return module.partition(".")[0]


def _is_installed(path: Path) -> bool:
    """Whether a path is in Python's standard library or in a site-packages folder."""
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(path.resolve().is_relative_to(Path(library).resolve()) for library in libraries)
