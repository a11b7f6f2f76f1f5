"""Which adapter a member keeps, and a sentence that says why.

Validation rows come from what a member has already answered. They cannot show what an adapter has
learnt from others, so they never have to favour that adapter. They can only veto it.
"""

from collections.abc import Sequence
from statistics import fmean, stdev

from fedrobust.ledger.records import Choice

ALONE, DISTILLED, SHARED = "alone", "distilled", "shared"

_STANDARD_ERRORS = 2
"""An adapter that is no worse than the other falls this far behind in about one run in forty."""


def is_clearly_worse(scores: Sequence[float], than: Sequence[float]) -> bool:
    """Whether ``scores`` are lower by more than luck. Both are for the same rows, in one order."""
    gaps = [other - score for score, other in zip(scores, than, strict=True)]
    if len(gaps) < 2:
        return False
    return fmean(gaps) > _STANDARD_ERRORS * stdev(gaps) / len(gaps) ** 0.5


def explanation(choice: Choice) -> str:
    """For people: why the member kept what it kept, and what its spot checks found."""
    if not choice.checked:
        return _why_kept(choice)
    caught = f"The shared adapter was wrong in {choice.caught} of {choice.checked} checked answers."
    return f"{_why_kept(choice)} {caught}"


def _why_kept(choice: Choice) -> str:
    if choice.kept == ALONE:
        return f"Kept the adapter that it trained alone, since {_against_the_other(choice)}."
    if choice.kept == DISTILLED:
        return f"Kept the student, which {_lesson(choice)}, since {_for_the_other(choice)}."
    tuned = "" if choice.kept == SHARED else ", tuned at home"  # as a stored run may say
    return f"Kept the shared adapter{tuned}, since it does not distil and {_for_the_other(choice)}."


def _lesson(choice: Choice) -> str:
    written = f" ({choice.written:,} to prompts that the base model wrote)"
    learnt = f"learnt {choice.answered:,} of the shared adapter's answers"
    return learnt + written if choice.written else learnt


def _for_the_other(choice: Choice) -> str:
    scores = choice.validation
    if ALONE not in scores:
        return "no validation rows spoke against it"
    return (
        "it was not clearly worse on validation rows "
        f"({scores[choice.kept]:.2f}, and {scores[ALONE]:.2f} alone)"
    )


def _against_the_other(choice: Choice) -> str:
    scores = choice.validation
    other, name = (DISTILLED, "student") if choice.distils else (SHARED, "shared adapter")
    if choice.teacher_ruined:
        return "the shared adapter is damaged: on its rows, the base model does better"
    if other not in scores:
        return "the shared adapter had nothing to teach it on the prompts that it had"
    return (
        f"validation rows did not support the {name} "
        f"({scores[other]:.2f}, and {scores[ALONE]:.2f} alone)"
    )
