from fedrobust.auditing.tasks import group_by_task
from fedrobust.data.samples import Sample


def rows(answers, count=30):
    return [Sample.of(f"question {index}", answers[index % len(answers)]) for index in range(count)]


def test_organisations_with_the_same_answers_are_one_task_and_small_ones_are_pooled():
    organisations = {
        "north": rows("abcd"),
        "travel": rows("wxyz"),
        "tiny": rows("k", 5),
        "south": rows("bcde"),
        "wee": rows("m", 5),
    }
    tasks = group_by_task(organisations)
    assert {name: len(task_rows) for name, task_rows in tasks.items()} == {
        "north, south": 60,
        "travel": 30,
        "tiny, wee": 10,
    }


def test_one_task_has_no_name():
    assert list(group_by_task({"north": rows("ab"), "south": rows("ab")})) == [None]


def test_many_tasks_cost_no_more_than_sixteen_and_lose_no_row():
    tasks = group_by_task({f"o{number}": rows([str(number)]) for number in range(100)})
    assert (len(tasks), sum(map(len, tasks.values()))) == (16, 3000)
    assert list(tasks)[-1] == "o15, o16, o17 and 82 more"
