"""``MemberSession``: all that an honest member does in a run, whichever runtime carries its bytes.

update = session.answer(task, memory)       # in each round
verdict = session.review(request, seed)     # when it is asked
choice, adapter = session.at_home(checkpoints).keep(teacher, distils=True)   # at the end
"""

from dataclasses import dataclass, field

from fedrobust.aggregation.origin import Origin
from fedrobust.identity.signing import Signer
from fedrobust.ledger.records import Verdict
from fedrobust.lora.state_dicts import Tensors, pack, unpack, widened
from fedrobust.member.checkpoints import Checkpoints
from fedrobust.member.data import MemberData
from fedrobust.member.home import Home
from fedrobust.member.reviewer import Reviewer
from fedrobust.member.rollouts import RolloutSource
from fedrobust.member.tasks import Memory, Task
from fedrobust.progress import Progress, silent
from fedrobust.review.messages import ReviewRequest
from fedrobust.training.local import LocalTraining
from fedrobust.training.privacy.dp_sgd import PrivateTraining


@dataclass(frozen=True)
class MemberSession:
    """One organisation's key, rows and environments. It opens no socket and reads no clock."""

    name: str
    key: Signer
    training: LocalTraining
    data: MemberData = field(default_factory=MemberData)
    rollout_worker: RolloutSource | None = None
    private: PrivateTraining | None = None
    """What trains in place of ``training``, for all that leaves the member."""
    rolls_out: bool = True
    """Whether it may try the shared adapter in its environments, to learn from the episodes."""

    def train(self, task: Task) -> Tensors:
        """A rollout worker first tries the model in its environments."""
        if self.private:
            return self.private(task.start, task.stage)
        start, worker = task.start, self.rollout_worker if self.rolls_out else None
        adapter = {**self.training.frozen, **start}
        fresh = worker.rows(adapter, task.round - 1, task.stage) if worker else ()
        return self.training(start, task.turn, stage=task.stage, fresh=fresh)

    def answer(self, task: Task, memory: Memory | None, trained: Tensors | None = None) -> bytes:
        """The signed update. ``trained`` is the result of ``train``, if the caller has it."""
        start = task.start
        trained = trained or self.train(task)
        if (momentum := self.training.settings.momentum) and memory:
            earlier, scale = widened(memory.start), self.training.learner.settings[1].scale
            now, then = (Origin(model, scale, flat=task.flat) for model in (start, earlier))
            old = then.step_to(unpack(task.transport, earlier, memory.sent))
            trained = now.after(momentum * old + (1 - momentum) * now.step_to(trained))
        return task.sign(self.name, self.key, pack(task.transport, start, trained))

    def review(self, request: ReviewRequest, seed: int) -> Verdict:
        """A private member finds nothing, since a verdict would tell of its rows."""
        if self.private:
            return Verdict()
        own, worker = self.training, self.rollout_worker
        # A merge is scored on the first rows, which for an agent must be its episodes.
        rows = [*own.samples, *self.data.test] if worker else [*self.data.test, *own.samples]
        return Reviewer(own.learner, rows, own.frozen, seed, worker)(request)

    def at_home(self, checkpoints: Checkpoints, progress: Progress = silent) -> Home:
        """Its work after the last round."""
        worker = self.rollout_worker if self.rolls_out else None
        return Home(self.training, self.data, checkpoints, progress, worker)
