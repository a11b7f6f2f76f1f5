from pathlib import Path

import pytest

from fedrobust import InputError
from tests.environments.playing import assert_only_the_expert_earns, begun, played

PAGES = [
    f"The keeper of lighthouse {here} was taught by old {there} on island{number}."
    for number, (here, there) in enumerate((f"Ærø{n}x", f"Ærø{(n + 1) % 30}x") for n in range(30))
]


def saved(folder, **how):
    folder.mkdir()
    (folder / "pages.md").write_text("\n\n".join(PAGES), **how)
    return f"research(source='{folder}', difficulty=2)"


@pytest.mark.parametrize("options", ["", "difficulty=5, length=3, layouts=3"])
def test_only_the_expert_earns_in_generated_tasks(options):
    assert_only_the_expert_earns(f"research({options})", range(30))


def test_each_hop_can_be_found_by_searching_and_says_what_it_should():
    for trajectory in played("research(difficulty=3)", tasks=range(20)):
        env = begun("research(difficulty=3)", trajectory.task)
        for hop in env.questions[0].hops:
            assert f"{hop.source}: {hop.query} (" in env.step("search", {"query": hop.query})
            assert hop.finding in env.step("read", {"id": hop.source})


def test_the_newest_of_two_sources_is_the_right_one():
    disputes = 0
    for task in range(10):
        env = begun("research(difficulty=2)", task)
        for hop in env.questions[0].hops:
            rivals = [d for d in env.collection.documents.values() if f"{hop.query} (" in d.title]
            assert max(rivals, key=lambda rival: rival.title).id == hop.source
            disputes += len({rival.text for rival in rivals}) > 1
    assert disputes > 3


def test_a_source_must_be_read_before_it_is_cited():
    env = begun("research")
    *_, answer = env.expert()
    assert "before you cite it" in env.step("answer", answer.arguments)
    assert (env.done, env.reward(env.verify())) == (False, 0)


@pytest.mark.parametrize("query", ['" OR 1', "title:* NEAR(", "'; DROP TABLE pages; --", "\0"])
def test_a_query_is_only_words(query):
    assert begun("research").step("search", {"query": query}) == "No match."


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("0.1 + 0.2", "0.3"),
        ("-(7 // 2) * 4 % 5", "3"),
        ("1 / 0", "Error: that divides"),
        ("9 ** 9 ** 9", "Error: write"),
        ("__import__('os')", "Error: write"),
        ("1e999", "Error: write"),
        ("(" * 190, "Error: write"),
    ],
)
def test_the_calculator_only_calculates(expression, result):
    assert begun("research").step("calculate", {"expression": expression})[: len(result)] == result


def test_a_folder_gives_the_same_tasks_however_it_was_saved(tmp_path):
    ways = [{}, {"encoding": "utf-16"}, {"encoding": "cp1252", "newline": "\r\n"}]
    specs = [saved(tmp_path / str(index), **how) for index, how in enumerate(ways)]
    first, *others = ([trajectory.messages for trajectory in played(spec)] for spec in specs)
    assert others == [first, first]
    assert_only_the_expert_earns(specs[0])


def test_real_prose_gives_questions_whose_later_hops_are_not_in_the_goal():
    spec = f"research(source='{Path(__file__).parents[2] / 'docs'}', difficulty=2)"
    for task in range(5):
        env = begun(spec, task)
        (question,) = env.questions
        assert len({hop.source for hop in question.hops}) == 2
        assert f'"{question.hops[0].finding}"' not in env.goal
        assert question.hops[1].source in env.step("search", {"query": question.hops[1].query})


def test_a_folder_that_cannot_serve_is_explained(tmp_path):
    with pytest.raises(InputError, match="holds no text"):
        begun(f"research(source='{tmp_path}')")
    (tmp_path / "a.txt").write_text("Too short.")
    with pytest.raises(InputError, match="too few passages"):
        begun(f"research(source='{tmp_path}')")
