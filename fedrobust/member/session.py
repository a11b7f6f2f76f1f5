"""``MemberSession``: all that an honest member does in a run, whichever runtime carries its bytes.

A runtime calls it like this:

    update = session.answer(task, memory)       # in each round
    verdict = session.review(request, seed)     # when the member is asked to review a merge
    choice, adapter = session.at_home(checkpoints).keep(teacher, distils=True)   # at the end
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from fedrobust.aggregation.origin import Origin
from fedrobust.aggregation.rounding import Rounding
from fedrobust.data.tokens import Tokens
from fedrobust.errors import RefusedError
from fedrobust.hiding.coordinates import Coordinates
from fedrobust.hiding.shares import Turn, hide
from fedrobust.identity.signing import Signer
from fedrobust.ledger.records import Verdict
from fedrobust.lora.state_dicts import Tensors, decode, encode
from fedrobust.lora.transports import unpack
from fedrobust.lora.vector import Vector
from fedrobust.member.carried import Carried
from fedrobust.member.checkpoints import Checkpoints
from fedrobust.member.data import MemberData
from fedrobust.member.home import Home
from fedrobust.member.memory import Earlier
from fedrobust.member.methods import MemberMethod
from fedrobust.member.reviewer import Reviewer
from fedrobust.member.rollouts import RolloutSource
from fedrobust.member.tasks import LastUpdate, Task
from fedrobust.progress import Progress, silent
from fedrobust.review.messages import ReviewRequest
from fedrobust.training.local import LocalTraining
from fedrobust.training.privacy.dp_sgd import PrivateTraining

OwnTrainer = Callable[[LocalTraining, Task], Tensors]
"""A member's own code, which trains a task's adapter. ``own_trainer.py`` has the two kinds."""

_REMAINDER = "remainder"
_CARRIED_SHARE = 0.5
"""How much of what a hidden update has left out goes into the next. The member's next training
makes up for some of it anyway, so carrying all of it would overshoot."""


@dataclass(frozen=True)
class MemberSession:
    """One organisation's key, rows and environments. It opens no socket and reads no clock."""

    name: str
    key: Signer
    training: LocalTraining
    """The member's model, training rows and training settings."""
    data: MemberData = field(default_factory=MemberData)
    rollout_worker: RolloutSource | None = None
    """For a member that trains an agent: runs episodes in the member's environments."""
    dp_training: PrivateTraining | None = None
    """DP-SGD, for a member with differential privacy. It trains every update that the member sends.
    ``training`` is then used only after the last round, for the adapter that the member keeps."""
    rolls_out: bool = True
    """Whether the member may run the shared adapter in its environments, to learn from episodes."""
    own_trainer: OwnTrainer | None = None
    """Trains the updates in place of ``training``, which is then used only after the last round."""
    carried: Carried | None = None
    """Where the member keeps what rounding has left out of its last update."""
    method: MemberMethod | None = None
    """The plug-in that ``train.method`` names."""
    second_server: str | None = None
    """That server's public key, if the federation has one. The member then hides every update,
    whatever the coordinator asks."""

    def train(self, task: Task) -> Tensors:
        """Train the task's adapter for one round. An agent first runs episodes to train on."""
        if self.second_server:
            # If a coordinator could have the same batches trained in two rounds, the difference
            # between two sums would be exactly the update of a member that only one of them has.
            task = replace(task, turn=task.round)
        start = task.start
        if self.dp_training:
            return self.dp_training(start, task.stage)
        if self.own_trainer:
            return self.own_trainer(self.training, task)
        episode_rows: Sequence[Tokens] = ()
        if self.rollout_worker and self.rolls_out:
            adapter = {**self.training.frozen, **start}
            version = task.round - 1
            episode_rows = self.rollout_worker.rows(adapter, version, task.stage)
        if self.method:
            return self.method.train(self.training, task, episode_rows)
        if episode_rows and episode_rows[0].advantage is not None:
            return self.training.reinforce(start, episode_rows, task.stage)
        if self.training.steps > self.training.settings.steps:
            return self._train_long_turn(task, start, episode_rows)
        return self.training(start, task.turn, stage=task.stage, fresh=episode_rows)

    def answer(
        self, task: Task, memory: LastUpdate | None, trained: Tensors | None = None
    ) -> bytes:
        """Train on ``task``, and return the signed update.

        Args:
            task: What the member is asked to train.
            memory: The member's last update, if it has sent one. Only momentum needs it.
            trained: The result of ``train``, if the caller already has it.
        """
        start = task.start
        if not trained:
            trained = self.train(task)
        if self.training.settings.momentum and memory and not self.second_server:
            trained = self._apply_momentum(task, start, trained, memory)
        if self.second_server:
            payload = self._hidden_payload(task, start, trained, self.second_server)
            return task.sign(self.name, self.key, payload)
        payload = self._payload(task, start, trained)
        notes = self.method.notes(task) if self.method and task.takes_notes else {}
        if notes:
            payload = encode(decode(payload) | notes)
        return task.sign(self.name, self.key, payload)

    def own_version(self, shared: Tensors) -> Tensors | None:
        """What the member uses in place of the last shared adapter, if its method says so."""
        return self.method.own_version(self.training, encode(shared)) if self.method else None

    def review(self, request: ReviewRequest, seed: int) -> Verdict:
        """Test a merge on the member's rows.

        A member with differential privacy gives an empty verdict, since any finding would tell
        something about its rows. So does an agent that has no rows.
        """
        training = self.training
        if self.dp_training or not (training.samples or self.data.test):
            return Verdict()
        # A merge is scored on the first rows, which for an agent must be its episodes.
        if self.rollout_worker:
            rows = [*training.samples, *self.data.test]
        else:
            rows = [*self.data.test, *training.samples]
        reviewer = Reviewer(training.learner, rows, training.frozen, seed, self.rollout_worker)
        return reviewer(request)

    def at_home(
        self, checkpoints: Checkpoints, progress: Progress = silent, earlier: Earlier | None = None
    ) -> Home:
        """Set up the member's work after the last round, which goes on from any ``earlier`` run."""
        rollout_worker = self.rollout_worker if self.rolls_out else None
        earlier = earlier or Earlier()
        return Home(self.training, self.data, checkpoints, progress, rollout_worker, earlier)

    def _payload(self, task: Task, start: Tensors, trained: Tensors) -> bytes:
        """Encode the update, as a patch to ``start`` if the run's transport has patches."""
        rounding = Rounding(task.transport, task.flat)
        carried = self.carried.read(task.round) if self.carried else {}
        rounded = rounding.round_update(start, trained, Vector.unpack(carried, _REMAINDER))
        if rounded is None:
            return encode(trained)
        if self.carried:
            self.carried.write(task.round, rounding.remainder(rounded).pack(_REMAINDER))
        return rounded.patch

    def _hidden_payload(
        self, task: Task, start: Tensors, trained: Tensors, second_server: str
    ) -> bytes:
        """Mask the update's coordinates. What those leave out is carried to the next update."""
        _, lora_settings = self.training.learner.settings
        origin = Origin(start, lora_settings.scale, flat=task.flat)
        try:
            step = origin.step_to(trained)
        except RefusedError:  # the training diverged, and the coordinator will refuse this
            return b""
        carried = self.carried.read(task.round) if self.carried else {}
        remainder = Vector.unpack(carried, _REMAINDER)
        if remainder:
            step += _CARRIED_SHARE * remainder
        coordinates = Coordinates(origin.vector)
        values, left_out = coordinates.split(step)
        if self.carried:
            self.carried.write(task.round, left_out.pack(_REMAINDER))
        turn = Turn(run=task.run, round=task.round, base=task.base, size=coordinates.size)
        return hide(values, turn, self.name, self.key, second_server)

    def _train_long_turn(self, task: Task, start: Tensors, fresh: Sequence[Tokens]) -> Tensors:
        """Take more steps than the usual member, in two parts, so as to measure the first."""
        training = self.training
        batches = training.with_fresh_rows(training.batches_of(task.turn), fresh, task.turn)
        usual_count = training.settings.steps * training.settings.accumulation
        after_usual = training.train_on(start, batches[:usual_count], task.stage)
        after_all = training.train_on(after_usual, batches[usual_count:], task.stage)
        return shortened_to_usual_length(training, task, after_usual, after_all)

    def _apply_momentum(
        self, task: Task, start: Tensors, trained: Tensors, last_update: LastUpdate
    ) -> Tensors:
        """Move from ``start`` by a mix of the last step that was sent and the new step."""
        momentum = self.training.settings.momentum
        _, lora_settings = self.training.learner.settings

        # Under `bf16` and `int8`, a node of release 0.1 stored this adapter in bf16.
        last_start = {key: tensor.float() for key, tensor in decode(last_update.start).items()}
        last_origin = Origin(last_start, lora_settings.scale, flat=task.flat)
        last_step = last_origin.step_to(unpack(task.transport, last_start, last_update.sent))

        origin = Origin(start, lora_settings.scale, flat=task.flat)
        new_step = origin.step_to(trained)
        return origin.after(momentum * last_step + (1 - momentum) * new_step)


def shortened_to_usual_length(
    training: LocalTraining, task: Task, after_usual: Tensors, after_all: Tensors
) -> Tensors:
    """Shorten the change to ``after_all`` until it is no longer than that to ``after_usual``.

    A member with many rows takes more than ``train.steps``. A longer update would move the model
    further for a reason that nobody can check, so rules clip it, or drop it as an attacker's. So
    the member's other rows improve its update's direction, and not its length.
    """
    _, lora_settings = training.learner.settings
    origin = Origin(task.start, lora_settings.scale, flat=task.flat)
    try:
        usual_length = origin.step_to(after_usual).norm()
        step = origin.step_to(after_all)
    except RefusedError:  # the training diverged, and the merge will refuse the update
        return after_all
    length = step.norm()
    if length <= usual_length:
        return after_all
    return origin.after(usual_length / length * step)
