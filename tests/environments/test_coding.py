import pytest

from fedrobust import InputError
from tests.environments.playing import assert_only_the_expert_earns, begun, played

SOURCE = '''\
def doubled(x):
    """Twice x."""
    return 2 * x


class Box:
    def area(self, a, b):
        result = a * b
        return result


def only_called(x):
    return x
'''
TESTS = """\
import pytest
from shapes.core import Box, doubled, only_called

def test_one():
    only_called(1)
    assert doubled(1) == 2

@pytest.mark.parametrize("x", [21, 33])
def test_more(x):
    assert doubled(x) == x + x

class TestBox:
    def test_area(self):
        assert Box().area(6, 7) == 42
"""


@pytest.fixture
def repository(tmp_path):
    files = {"src/shapes/core.py": SOURCE, "tests/test_core.py": TESTS, "node.key": "secret"}
    for path, text in (files | {".env": "secret"}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "link.txt").symlink_to(tmp_path / ".env")
    return tmp_path


@pytest.mark.parametrize("options", ["", "difficulty=4, length=2, layouts=3"])
def test_only_the_expert_earns_in_generated_tasks(options):
    assert_only_the_expert_earns(f"coding({options})")


def test_a_subtask_needs_the_one_that_it_calls_and_nothing_else_may_break():
    env = begun("coding(length=2, feedback='subtask')")
    first, second = (call for call in env.expert() if call.name == "edit")
    env.step(second.name, second.arguments)
    assert list(env.verify().values()) == [0, 0]
    env.state.clear()
    env.step(first.name, first.arguments)
    assert (list(env.verify().values()), env.reward(env.verify())) == ([1, 0], 0.5)
    assert env.step("run_tests", {}).startswith("1 of 2 passed.\ntest_")
    sound = env.challenge.functions[-1]
    env.step("edit", {"path": sound.path, "old": "", "new": f"{sound.name} = abs"})
    assert list(env.verify().values()) == [0, 0]


def test_passing_the_visible_tests_is_not_enough():
    env = begun("coding")
    (fix,), tests = env.challenge.fixes, env.step("read", {"path": "tests/test_all.py"})
    constant = f"\ndef {fix.function}(x):\n    return {tests.rpartition('== ')[2]}\n"
    env.step("edit", {"path": fix.path, "old": "", "new": constant})
    assert (env.step("run_tests", {}), env.reward(env.verify())) == ("1 of 1 passed.", 0)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("read", {"path": __file__}, "there is no file"),
        ("read", {"path": "../../x"}, "there is no file"),
        ("read", {"file": "x"}, "Call read(path, start, end)"),
        ("read", "not an object", "Call read(path, start, end)"),
        ("edit", {"path": "tests/test_all.py", "old": "t", "new": ""}, "must have it once"),
        ("reed", {}, "Did you mean 'read'?"),
        ("verify", {}, "there is no tool 'verify'"),
    ],
)
def test_a_wrong_call_is_explained_to_the_agent(name, arguments, message):
    assert message in begun("coding").step(name, arguments)


@pytest.mark.slow
def test_a_users_repository_becomes_tasks(repository):
    spec, before = f"coding(source='{repository}', length=2)", sorted(repository.rglob("*"))
    env = begun(spec)
    assert sorted(fix.function for fix in env.challenge.fixes) == ["area", "doubled"]
    assert env.step("list_files", {}) == "src/\ntests/"
    assert [env.step("search", {"text": text}) for text in ("secret", "2 * x", "42")] == [
        "No match."
    ] * 3
    assert env.step("run_tests", {}) == "0 of 2 passed."
    assert_only_the_expert_earns(env, tasks=[2])
    assert [trajectory.reward for trajectory in played(env, "cheat", [0])] == [0]
    alone = f"coding(source='{repository}')"
    task = next(n for n in range(1, 99, 3) if "doubled" in env.reset(n).split("\n")[0])
    assert [trajectory.reward for trajectory in played(alone, "cheat", [task])] == [0]
    assert sorted(repository.rglob("*")) == before


def test_a_repository_whose_tests_do_not_run_is_explained(repository):
    (repository / "tests/test_core.py").write_text("import not_installed")
    with pytest.raises(InputError, match="No module named 'not_installed'"):
        begun(f"coding(source='{repository}')")


def test_humaneval(shared):
    spec = f"coding(source='{shared}/formats/HumanEval.jsonl.gz')"
    assert_only_the_expert_earns(spec, tasks=range(2))
    assert begun(spec).step("search", {"text": "candidate"}) == "No match."
    with pytest.raises(InputError, match="row 1: 'prompt' is missing"):
        begun(f"coding(source='{shared}/formats/gsm8k_test.jsonl')")
