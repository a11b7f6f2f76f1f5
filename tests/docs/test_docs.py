"""The manual says what the code does. `make docs` checks its links."""

import ast
import json
import re
import runpy
import shlex
from collections import defaultdict
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import click
import pytest
import typer

from benchmarks.__main__ import find_benchmarks, main as benchmarks_main
from docs.reference import generate
from fedrobust.aggregation.rules import RULES
from fedrobust.api.probes import PROBES
from fedrobust.attacks.named import ATTACKS
from fedrobust.cli import app
from fedrobust.runtimes.node.settings import load_member_file
from fedrobust.settings import fields

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
KEYS = {key for schema in generate.FILES.values() for key, _ in fields(schema)}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_reference_is_what_the_code_says():
    stale = [page.name for page, text in generate.pages().items() if page.read_text() != text]
    assert stale == [], "Run `make reference`."


def declaring_class(schema, key):
    *sections, name = key.split(".")
    for section in sections:
        schema = schema.model_fields[section].annotation
    return next(cls for cls in schema.__mro__ if name in vars(cls).get("__annotations__", {}))


def test_every_key_is_declared_once_with_its_help():
    classes = defaultdict(set)
    for schema in generate.FILES.values():
        for key, field in fields(schema):
            assert field.description, key
            classes[key].add(declaring_class(schema, key))
    # A scenario's `defence.screen` decides for its members. A coordinator's only asks them.
    assert [key for key in classes if len(classes[key]) > 1] == ["defence.screen"]


def test_every_command_and_argument_has_help():
    page = generate.pages()[ROOT / "docs/reference/commands.md"]
    assert "### roster sign" in page
    assert re.findall(r"^\| (`.*`) \|.*\|  \|$", page, re.MULTILINE) == []


def test_the_manual_names_only_keys_that_exist():
    sections = "|".join({key.partition(".")[0] for key in KEYS if "." in key})
    pattern = rf"(?:`|--set '?)((?:{sections})\.[a-z_0-9]+)(?=[`= ])"
    named = {key for page in PAGES for key in re.findall(pattern, page.read_text())}
    files = {key for key in named if key.endswith((".json", ".csv", ".py"))}
    assert len(named) > 50
    assert named - files - KEYS == set()


def test_the_manual_shows_only_commands_and_options_that_exist():
    scripts = "\n".join(block for page in PAGES for block in blocks(page, "sh"))
    lines = re.findall(r"^ *fedrobust (.*)", scripts.replace("\\\n", " "), re.MULTILINE)
    assert len(lines) > 50
    for line in lines:
        words = shlex.split(line, comments=True)
        command = typer.main.get_command(app)
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        known = {option for parameter in command.params for option in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= known, line


@pytest.mark.parametrize(
    ("page", "registry"),
    [("reference/rules", RULES), ("reference/attacks", ATTACKS), ("explanation/audit", PROBES)],
)
def test_every_rule_attack_and_probe_is_described(page, registry):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in registry.builtins if f"`{name}`" not in text] == []


@pytest.mark.parametrize(
    "page",
    [
        "how-to/write-an-environment",
        "how-to/flower-app",
        pytest.param("reference/plug-ins", marks=pytest.mark.slow),
    ],
)
def test_the_python_examples_pass_their_own_assertions(page, tmp_path):
    """Blocks marked ``py`` are fragments, and those marked ``python`` are whole."""
    source = "".join(blocks(ROOT / f"docs/{page}.md", "python"))
    assert "assert " in source
    (tmp_path / "page.py").write_text(source)
    runpy.run_path(str(tmp_path / "page.py"))


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_a_notebook_keeps_its_outputs(notebook):
    cells = [c for c in json.loads(notebook.read_text())["cells"] if c["cell_type"] == "code"]
    assert all(cell["execution_count"] for cell in cells), "Run `make notebooks`."
    assert any(cell["outputs"] for cell in cells)
    assert re.findall(r"site-packages|/tmp/", notebook.read_text()) == [], "no machine's paths"


def test_the_source_names_only_pages_that_exist():
    sources = [*ROOT.glob("fedrobust/**/*.py"), *ROOT.glob("strategies/src/**/*.py")]
    text = "".join(source.read_text() for source in sources)
    named = set(re.findall(r"docs/[\w/-]+\.md", text))
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_example_member_file_loads():
    assert load_member_file(ROOT / "clients/member.toml", {}).key.endswith(
        "clients/keys/node-1.key"
    )


def test_the_benchmarks_import_what_exists():
    """They take too long to run here, so a move would otherwise break them unnoticed."""
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("benchmarks/*/*.py"))
    lines = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    wanted = {(line.module, alias.name) for line in lines for alias in line.names}
    ours = [pair for pair in wanted if pair[0].startswith(("fedrobust", "benchmarks"))]
    assert ours
    missing = [(module, name) for module, name in ours if not hasattr(import_module(module), name)]
    assert [pair for pair in missing if not find_spec(".".join(pair))] == []


def test_every_page_of_results_names_a_benchmark_that_is_listed(capsys):
    pages = "".join(page.read_text() for page in ROOT.glob("benchmarks/*/*.md"))
    named = set(re.findall(r"python -m benchmarks ([\w/]+)", pages))
    assert named | {"gpu/gpu_check"} == set(find_benchmarks())

    assert benchmarks_main([]) == 0
    listed = capsys.readouterr().out
    assert all(name in listed for name in named)
    assert benchmarks_main(["speed/rule_sped"]) == 2
    assert "Did you mean speed/rule_speed?" in capsys.readouterr().err
