"""What an honest member does with a task."""

from fedrobust.adapters.payload import Tensors
from fedrobust.agents.practice import Practice
from fedrobust.federation.member import Task
from fedrobust.training.local import LocalTraining


def train_on(training: LocalTraining, practice: Practice | None, task: Task) -> Tensors:
    """A rollout worker first tries the model in its environments."""
    start = task.start
    fresh = (
        practice.rows({**training.frozen, **start}, task.round - 1, task.stage) if practice else ()
    )
    return training(start, task.turn, stage=task.stage, fresh=fresh)
