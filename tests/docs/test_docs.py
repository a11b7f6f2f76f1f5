import ast
import json
import re
import runpy
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from fedrobust.aggregation.rules import RULES
from fedrobust.api.probes import PROBES
from fedrobust.attacks.named import ATTACKS
from fedrobust.ledger.resuming import PLANNED
from fedrobust.runtimes.job import Job
from fedrobust.runtimes.node.settings import MemberFile, PeerFile, load_member_file
from fedrobust.settings import fields
from fedrobust.simulation.matrices.matrix import Matrix

ROOT = Path(__file__).parents[2]
PAGES = [
    page
    for pattern in ("*.md", "docs/**/*.md", "[cs]*/README.md", "benchmarks/*/*.md")
    for page in ROOT.glob(pattern)
]


AGENT = {key: field for key, field in fields(Matrix) if key.startswith("agent.")}
REFERENCES = {
    "agents": [*AGENT.items()],
    "scenarios": [f for f in fields(Matrix) if f[0] not in AGENT],
    "deployment": [
        *(f for f in fields(MemberFile) if f[0] not in AGENT),
        *(f for f in fields(Job) if f[0].startswith("server.")),
    ],
    "gossip": [
        *(f for f in fields(PeerFile) if f[0] not in dict(fields(MemberFile))),
        *(f for f in fields(Job) if f[0] == "gossip.run"),
    ],
}


@pytest.mark.parametrize("page", REFERENCES)
def test_a_reference_is_what_the_source_says(page):
    text = (ROOT / f"docs/{page}.md").read_text()
    rows, expected = re.findall(r"^\| `[\w.]+` \|.*\|.*\|$", text, re.MULTILINE), []
    for key, field in REFERENCES[page]:
        unset = field.default is None or field.is_required() or field.default_factory
        default = "" if unset else f"`{json.dumps(field.default)}`"
        default = "chosen" if key in PLANNED.keys() - {"defence.rule"} else default
        expected.append(f"| `{key}` | {default} | {' '.join(field.description.split())} |")
    assert sorted(rows) == sorted(expected)


@pytest.mark.parametrize(
    ("page", "registry"), [("rules", RULES), ("attacks", ATTACKS), ("audit", PROBES)]
)
def test_every_rule_attack_and_probe_is_described(page, registry):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in registry.builtins if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_page_on_writing_an_environment_runs(tmp_path):
    page = (ROOT / "docs/writing-an-environment.md").read_text()
    (tmp_path / "page.py").write_text("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    assert runpy.run_path(str(tmp_path / "page.py"))["saved"]["state"] == {"paid": 5}


def test_the_example_member_file_loads():
    assert load_member_file(ROOT / "clients/member.toml", {}).key.endswith(
        "clients/keys/node-1.key"
    )


def test_the_benchmarks_import_what_exists():
    """They take too long to run here, so a move would otherwise break them unnoticed."""
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("benchmarks/*/*.py"))
    lines = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    wanted = {(line.module, each.name) for line in lines for each in line.names}
    own = [
        (module, name) for module, name in wanted if module.startswith(("fedrobust", "benchmarks"))
    ]
    assert own
    missing = [(module, name) for module, name in own if not hasattr(import_module(module), name)]
    assert [pair for pair in missing if not find_spec(".".join(pair))] == []
