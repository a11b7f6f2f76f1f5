"""The keys that describe a member's rows and what it keeps.

A scenario sets them for every simulated member, and a member's file for one real member. Each of
those files adds keys of its own to these tables.
"""

from fedrobust.data.reader import Columns
from fedrobust.settings import Settings
from fedrobust.training.metrics import AUTO


class DataFiles(Columns):
    """The keys of a ``[data]`` table that name files."""

    train: str | None = None
    """The training rows: a file or a folder. Without it, a simulation uses the demo's task, and a
    member needs `agent.environments`."""
    test: str | None = None
    """The test rows. By default about a tenth of the training rows are held out: at most 400 in a
    simulation, and 100 at a member."""
    unanswered: str | None = None
    """Traffic: prompts that a member is really asked, with no answers. The shared adapter answers
    them, and `personal/` learns from those answers. In a simulation, this file serves every member
    that has none in its own folder."""


class Keeping(Settings):
    """The keys of a ``[defence]`` table that decide which adapter a member keeps."""

    keep_best: bool | None = None
    """Hold out validation rows, and after the run write the member's own adapter to `personal/`.
    A real member does by default. A simulated member does if the scenario has
    `data.organisations`, `data.unanswered` or the `alone` baseline."""
    distil: bool | None = None
    """Keep only an adapter that the member has trained itself from the base model. This is the
    default wherever `personal/` is written. With `false`, `personal/` may be the shared adapter,
    with any backdoor in it."""


class Scoring(Settings):
    """The key of an ``[evaluation]`` table that chooses the metric."""

    metric: str = AUTO
    """The metric for generated answers: `exact_match`, `token_f1`, `rouge_l`, `json_f1` or a
    plug-in. `auto` chooses from each organisation's answers."""
