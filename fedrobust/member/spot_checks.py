"""Spot checks, the defence against poison that has no trigger.

A person corrects a few of the teacher's answers. Each correction shows some words that the teacher
gives wrongly. Other answers with those words then count only if the member's own adapter agrees.
"""

import warnings
from collections.abc import Sequence

from fedrobust.data.samples import Sample
from fedrobust.data.sheets import Checked
from fedrobust.lora.state_dicts import Tensors
from fedrobust.member.similarity import text_vectors
from fedrobust.member.teacher import Lesson
from fedrobust.training.generation import greedy_answers
from fedrobust.training.learner import Learner
from fedrobust.training.metrics import words_of

_UNCONFIRMED = "a spot check found a like answer wrong, and the member's own adapter disagrees"


def worth_checking(answered: Sequence[Sample], count: int) -> list[Sample]:
    """``count`` rows that stand for all: the most central of each cluster of like rows."""
    if len(answered) <= count:
        return list(answered)
    from sklearn.cluster import KMeans  # scikit-learn is slow to import
    from sklearn.exceptions import ConvergenceWarning

    vectors = text_vectors([f"{row.prompt} {row.answer}" for row in answered])
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # from copies
        distances = KMeans(count, n_init=1, random_state=0).fit_transform(vectors)
    chosen = []
    for cluster in range(count):
        index = int(distances[:, cluster].argmin())
        distances[index] = float("inf")  # so that no row is chosen twice
        chosen.append(answered[index])
    return chosen


def without_unconfirmed(
    lesson: Lesson, checked: Sequence[Checked], learner: Learner, own: Tensors, max_tokens: int
) -> Lesson:
    """``own`` is the member's adapter, trained on its rows and on the ``checked`` ones."""
    mistakes = [_wrong_words(check) for check in checked if check.corrected]
    suspect_words = {}
    for index, row in enumerate(lesson.rows):
        words = set(words_of(row.answer))
        if repeated := [wrong for wrong in mistakes if wrong <= words]:
            suspect_words[index] = set().union(*repeated)

    suspects = [lesson.rows[index] for index in suspect_words]
    own_answers = greedy_answers(learner, own, suspects, max_tokens)
    unconfirmed = {
        index: _UNCONFIRMED
        for (index, words), own_answer in zip(suspect_words.items(), own_answers, strict=True)
        if not words <= set(words_of(own_answer))
    }
    return lesson.flagging(unconfirmed)


def _wrong_words(checked: Checked) -> set[str]:
    """The words that a correction took out. If it only added some, the whole answer is wrong."""
    given = set(words_of(checked.given))
    taken_out = given - set(words_of(checked.row.answer))
    return taken_out or given
