"""The built-in data: one task for all members, and a consortium with two tasks.

The task is to send a shopper to one of six departments. The training rows and the test rows name
the same goods, in different wordings. The consortium's shops have that task, and its help desks
have another: to name the kind of a shopper's request.
"""

from collections.abc import Iterator

from fedrobust import seeds
from fedrobust.data.samples import Sample, draw_samples

_GOODS = {
    "kitchen": "frying pan, kettle, whisk, toaster, saucepan, cheese grater, blender, rolling pin",
    "garden": "lawn mower, rake, watering can, wheelbarrow, flower pot, hose, spade, hedge trimmer",
    "music": "guitar, violin, drum kit, trumpet, piano, flute, harmonica, saxophone",
    "sport": "tennis racket, football, golf club, skateboard, yoga mat, hockey stick, surfboard",
    "clothes": "winter coat, wool jumper, scarf, silk shirt, raincoat, skirt, denim jacket, dress",
    "office": "stapler, printer, notebook, filing cabinet, calculator, fountain pen, whiteboard",
}
_TRAIN_WORDINGS = (
    "Where can I find a {}?",
    "I would like to buy a {}.",
    "Do you sell a cheap {}?",
    "My {} broke and I need a new one.",
    "Show me your best {}, please.",
    "How much does a {} cost?",
    "I want to return this {}.",
    "Is the {} still on sale?",
    "We are looking for a {} as a gift.",
    "Can someone help me choose a {}?",
    "The {} that I ordered has not come.",
    "Which aisle has the {}?",
)
_TEST_WORDINGS = (
    "Any chance you stock a {}?",
    "Point me towards the {}.",
    "My neighbour recommended your {}.",
    "Who should I ask about a {}?",
)
_REQUESTS = {
    "price": ("How much is a {}?", "What does the {} cost?", "Is a {} expensive?"),
    "refund": ("I want my money back for this {}.", "Can I return the {}?", "Take this {} back."),
    "repair": ("My {} is broken.", "Can you fix a {}?", "The {} has stopped working."),
    "delivery": ("When will my {} arrive?", "The {} has not come.", "Please track my {}."),
    "advice": ("Which {} is best?", "Help me choose a {}.", "Can you recommend a {}?"),
    "stock": ("Do you have a {} left?", "Is the {} available?", "Is the {} sold out?"),
}

# The consortium.
_ORGANISATIONS_PER_TASK = 5
_KNOWN_ANSWERS = 3
"""Of its task's six answers, how many an organisation has training rows for."""
_TRAIN_ROWS = 72
_TEST_ROWS = 80
_TRAFFIC_ROWS = 100


def demo_task() -> tuple[list[Sample], list[Sample]]:
    """The training rows and the test rows of the task with departments."""
    return _department_rows(_TRAIN_WORDINGS), _department_rows(_TEST_WORDINGS)


def demo_organisations() -> Iterator[tuple[str, dict[str, list[Sample]]]]:
    """The names of five help desks and five shops, each with its rows by split.

    Each has training rows for half of its task's answers, and is asked about all of them.
    """
    for kind, (train, unseen) in {"desk": _desk_task(), "shop": _shop_task()}.items():
        answers = sorted({row.answer for row in train})
        test_and_traffic = draw_samples(unseen, _TEST_ROWS + _TRAFFIC_ROWS, "demo")
        for index in range(_ORGANISATIONS_PER_TASK):
            # Each organisation's answers overlap with the next one's by about half.
            first = index * _KNOWN_ANSWERS // 2
            known = [answers[(first + offset) % len(answers)] for offset in range(_KNOWN_ANSWERS)]
            known_rows = [row for row in train if row.answer in known]
            splits = {
                "train": draw_samples(known_rows, _TRAIN_ROWS, "demo", index),
                "test": test_and_traffic[:_TEST_ROWS],
                "unanswered": test_and_traffic[_TEST_ROWS:],
            }
            yield f"{kind}-{index + 1}", splits


def _shop_task() -> tuple[list[Sample], list[Sample]]:
    """The task with departments, with a prefix that tells its prompts from the help desks'."""

    def with_prefix(rows: list[Sample]) -> list[Sample]:
        return [row.rewritten(prompt=f"Department: {row.prompt}") for row in rows]

    train, test = demo_task()
    return with_prefix(train), with_prefix(test)


def _desk_task() -> tuple[list[Sample], list[Sample]]:
    """The help desks' training rows, and their unseen rows, which are about every fourth item."""
    goods = ", ".join(_GOODS.values()).split(", ")
    unseen_goods = goods[::4]
    train_goods = [item for item in goods if item not in unseen_goods]
    return _request_rows(train_goods), _request_rows(unseen_goods)


def _request_rows(goods: list[str]) -> list[Sample]:
    return [
        Sample.of(f"Request: {wording.format(item)}", request)
        for request, wordings in _REQUESTS.items()
        for wording in wordings
        for item in goods
    ]


def _department_rows(wordings: tuple[str, ...]) -> list[Sample]:
    """Every item in every wording, shuffled in a fixed way."""
    rows = [
        Sample.of(wording.format(item), department)
        for department, goods in _GOODS.items()
        for item in goods.split(", ")
        for wording in wordings
    ]
    return [rows[index] for index in seeds.generator("demo").permutation(len(rows))]
