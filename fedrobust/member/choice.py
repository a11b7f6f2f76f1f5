"""The test that decides which adapter a member keeps, and the sentence that explains the choice.

A member prefers an adapter that has learnt from the federation to the adapter that it trained
alone. Its validation rows cannot show what was learnt from others, since they come from what the
member has already answered. So the preferred adapter does not have to score higher on those rows.
It is kept unless it scores clearly lower.
"""

from collections.abc import Sequence
from statistics import fmean, stdev

from fedrobust.ledger.records import Choice

# The candidates' names, as ``Choice.kept`` and ``Choice.validation`` store them.
ALONE = "alone"
"""The adapter that was trained on the member's rows only."""
DISTILLED = "distilled"
"""The student, which has also learnt the shared adapter's answers."""
SHARED = "shared"
"""The federation's shared adapter itself."""

_STANDARD_ERRORS = 2
"""Of two equally good adapters, a given one falls this far behind in about one run in forty."""


def is_clearly_worse(scores: Sequence[float], than: Sequence[float]) -> bool:
    """Whether ``scores`` are lower than the scores in ``than`` by more than chance explains.

    This is a paired test, so both must be scores of the same rows, in the same order.
    """
    gaps = [other - score for score, other in zip(scores, than, strict=True)]
    if len(gaps) < 2:
        return False
    margin = _STANDARD_ERRORS * stdev(gaps) / len(gaps) ** 0.5
    return fmean(gaps) > margin


def explain_choice(choice: Choice) -> str:
    """Tell the user which adapter the member kept and why, and what its spot checks found."""
    sentence = _describe_choice(choice)
    if not choice.checked:
        return sentence
    spot_checks = (
        f"The shared adapter was wrong in {choice.caught} of {choice.checked} checked answers."
    )
    return f"{sentence} {spot_checks}"


def _describe_choice(choice: Choice) -> str:
    if choice.kept == ALONE:
        return f"Kept the adapter that it trained alone, since {_why_vetoed(choice)}."
    reason = _why_not_vetoed(choice)
    if choice.kept == DISTILLED:
        return f"Kept the student, which {_what_student_learnt(choice)}, since {reason}."
    if choice.kept == SHARED:
        return f"Kept the shared adapter, since it does not distil and {reason}."
    # A stored run may also say "tuned".
    return f"Kept the shared adapter, tuned at home, since it does not distil and {reason}."


def _what_student_learnt(choice: Choice) -> str:
    learnt = f"learnt {choice.answered:,} of the shared adapter's answers"
    if choice.written:
        learnt += f" ({choice.written:,} to prompts that the base model wrote)"
    return learnt


def _why_not_vetoed(choice: Choice) -> str:
    """The reason for keeping the student or the shared adapter."""
    scores = choice.validation
    if ALONE not in scores:
        return "no validation rows spoke against it"
    return (
        "it was not clearly worse on validation rows "
        f"({scores[choice.kept]:.2f}, and {scores[ALONE]:.2f} alone)"
    )


def _why_vetoed(choice: Choice) -> str:
    """The reason for not keeping the student or the shared adapter."""
    if choice.teacher_ruined:
        return "the shared adapter is damaged: on its rows, the base model does better"
    scores = choice.validation
    preferred = DISTILLED if choice.distils else SHARED
    if preferred not in scores:
        return "the shared adapter had nothing to teach it on the prompts that it had"
    label = "student" if choice.distils else "shared adapter"
    return (
        f"validation rows did not support the {label} "
        f"({scores[preferred]:.2f}, and {scores[ALONE]:.2f} alone)"
    )
