"""The built-in data: one task for all members, and a consortium with two tasks.

The task is to send a shopper to one of six departments. The goods are the same in training and
test, and no wording is. The consortium adds help desks, which name what a shopper wants.
"""

from collections.abc import Iterator

from fedrobust import seeds
from fedrobust.data.samples import Sample, drawn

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
_EACH_TASK, _OWN_ANSWERS = 5, 3
_TRAIN_ROWS, _TEST_ROWS, _TRAFFIC_ROWS = 72, 80, 100


def demo_task() -> tuple[list[Sample], list[Sample]]:
    """The training rows and the test rows."""
    return _rows(_TRAIN_WORDINGS), _rows(_TEST_WORDINGS)


def demo_organisations() -> Iterator[tuple[str, dict[str, list[Sample]]]]:
    """Five shops and five help desks, with their splits.

    Each has training rows for half of its task's answers, and is asked about all of them.
    """
    shops = [[r.rewritten(prompt=f"Department: {r.prompt}") for r in rows] for rows in demo_task()]
    goods = ", ".join(_GOODS.values()).split(", ")
    desks = [_requests([g for g in goods if g not in goods[::4]]), _requests(goods[::4])]
    for kind, (train, unseen) in {"desk": desks, "shop": shops}.items():
        answers = sorted({row.answer for row in train})
        others = drawn(unseen, _TEST_ROWS + _TRAFFIC_ROWS, "demo")
        for number in range(_EACH_TASK):
            known = (2 * answers)[number * _OWN_ANSWERS // 2 % len(answers) :][:_OWN_ANSWERS]
            own = drawn([r for r in train if r.answer in known], _TRAIN_ROWS, "demo", number)
            splits = {"train": own, "test": others[:_TEST_ROWS], "unanswered": others[_TEST_ROWS:]}
            yield f"{kind}-{number + 1}", splits


def _requests(goods: list[str]) -> list[Sample]:
    return [
        Sample.of(f"Request: {wording.format(item)}", request)
        for request, wordings in _REQUESTS.items()
        for wording in wordings
        for item in goods
    ]


def _rows(wordings: tuple[str, ...]) -> list[Sample]:
    rows = [
        Sample.of(wording.format(item), department)
        for department, goods in _GOODS.items()
        for item in goods.split(", ")
        for wording in wordings
    ]
    return [rows[i] for i in seeds.generator("demo").permutation(len(rows))]
