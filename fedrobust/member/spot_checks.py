"""Spot checks, the defence against poison that has no trigger.

A person corrects a few of the teacher's answers. Each correction shows some words that the teacher
gives wrongly. Another answer with those words is then learnt only if the adapter that the member
trained alone gives the same words.
"""

import warnings
from collections.abc import Sequence

from fedrobust.data.samples import Sample
from fedrobust.data.sheets import CheckedRow
from fedrobust.lora.state_dicts import Tensors
from fedrobust.member.similarity import text_vectors
from fedrobust.member.teacher import Lesson
from fedrobust.training.generation import generate_answer_texts
from fedrobust.training.learner import Learner
from fedrobust.training.metrics import words_of

_FLAG_REASON = "a spot check found a like answer wrong, and the member's own adapter disagrees"


def choose_rows_to_check(answered: Sequence[Sample], count: int) -> list[Sample]:
    """Choose ``count`` answered rows for a person to check.

    The rows are clustered by their text, and the most central row of each cluster is chosen.
    """
    if len(answered) <= count:
        return list(answered)
    from sklearn.cluster import KMeans  # scikit-learn is slow to import
    from sklearn.exceptions import ConvergenceWarning

    vectors = text_vectors([f"{row.prompt} {row.answer}" for row in answered])
    # K-means warns if duplicate rows leave it with fewer than ``count`` distinct clusters.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        distances = KMeans(count, n_init=1, random_state=0).fit_transform(vectors)
    chosen = []
    for cluster in range(count):
        index = int(distances[:, cluster].argmin())
        distances[index] = float("inf")  # so that no row is chosen twice
        chosen.append(answered[index])
    return chosen


def flag_repeated_mistakes(
    lesson: Lesson, checks: Sequence[CheckedRow], learner: Learner, alone: Tensors, max_tokens: int
) -> Lesson:
    """Flag the lesson's answers that repeat a corrected mistake, unless ``alone`` agrees with them.

    ``alone`` is the member's adapter, trained on its rows and on the checked answers.
    """
    mistakes = [_wrong_words(check) for check in checks if check.corrected]
    suspect_words: dict[int, set[str]] = {}  # by the row's index in the lesson
    for index, row in enumerate(lesson.rows):
        answer_words = set(words_of(row.answer))
        repeated = [mistake for mistake in mistakes if mistake.issubset(answer_words)]
        if repeated:
            suspect_words[index] = set().union(*repeated)

    suspect_rows = [lesson.rows[index] for index in suspect_words]
    alone_answers = generate_answer_texts(learner, alone, suspect_rows, max_tokens)
    reasons = {}
    for index, alone_answer in zip(suspect_words, alone_answers, strict=True):
        if not suspect_words[index].issubset(words_of(alone_answer)):
            reasons[index] = _FLAG_REASON
    return lesson.with_flagged(reasons)


def _wrong_words(check: CheckedRow) -> set[str]:
    """The words that a correction took out. If it only added words, the whole answer was wrong."""
    teacher_words = set(words_of(check.model_answer))
    removed_words = teacher_words - set(words_of(check.row.answer))
    return removed_words or teacher_words
