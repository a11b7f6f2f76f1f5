"""Notice that a round has made an agent worse, from its success on the same held-out tasks."""

import math
from collections.abc import Mapping

_STANDARD_ERRORS = 2.5
"""More than the usual 2, since each version is compared with the best of many."""


def describe_setback(success: Mapping[int, float], version: int, task_count: int) -> str | None:
    """Say how far ``version`` has fallen behind the best before it, if chance cannot explain that.

    ``success`` has, by version, the share of the tasks that the agent solved.
    """
    earlier = [number for number in success if number < version]
    if not earlier:
        return None
    best = max(reversed(earlier), key=success.__getitem__)  # of equals, the latest
    mean = (success[best] + success[version]) / 2
    standard_error = math.sqrt(2 * mean * (1 - mean) / task_count)
    if success[best] - success[version] <= _STANDARD_ERRORS * standard_error:
        return None
    return (
        f"The agent got worse: version {version} solves {success[version]:.0%} of the held-out "
        f"tasks, and version {best} solved {success[best]:.0%}. If it does not recover, go back "
        f"with `fedrobust rollback RUN --to {best}`."
    )
