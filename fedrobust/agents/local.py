"""A policy whose turns come from the loaded model."""

from collections.abc import Sequence

from fedrobust import seeds
from fedrobust.agents.context import shown
from fedrobust.agents.episode import Author, Episode
from fedrobust.agents.policies import Policy
from fedrobust.agents.replies import Reply, local_reply
from fedrobust.agents.settings import Agent
from fedrobust.data.samples import turn
from fedrobust.identity.signing import digest
from fedrobust.lora.state_dicts import Tensors, encode
from fedrobust.training.generation import continued, prompt_of
from fedrobust.training.learner import Learner
from fedrobust.training.streams import Stream


class Local(Policy):
    """A policy that generates its turns with the loaded model."""

    batched = True

    def __init__(self, learner: Learner, settings: Agent, temperature: float = 0, seed: int = 0):
        self._learner, self._settings = learner, settings
        self._temperature, self._seed = temperature, seed

    def with_adapter(self, adapter: Tensors, version: int | None = None) -> "Local":
        """Episodes that are under way go on with this adapter."""
        self._adapter, self.author = adapter, Author("model", digest(encode(adapter)), version)
        return self

    def act(self, episodes: Sequence[Episode]) -> list[Reply]:
        learner, settings = self._learner, self._settings
        most = min(settings.max_tokens, learner.max_length // 2)
        # A prompt that training would see whole is cut only if the model has no room to answer.
        room, prompts, streams = max(0, learner.max_length + most - learner.positions), [], []
        for each in episodes:
            if each.memory is None or each.memory[0] != self.author:
                each.memory = self.author, Stream()
            stream = each.memory[1]
            stream.rng = seeds.generator(self._seed, each.task, each.attempt, each.turns)
            messages = [*each.context.messages, turn("assistant", "a")]
            sample = shown(messages, each.tools, schemas=settings.schemas)
            prompts.append(prompt_of(learner, sample, room))
            streams.append(stream)
        texts = continued(learner, self._adapter, prompts, streams, most, self._temperature)
        return [
            local_reply(text, prompt, learner.encoder, each.tools)
            for text, prompt, each in zip(texts, prompts, episodes, strict=True)
        ]
