"""A policy that generates its turns with the model that is loaded in this process."""

from collections.abc import Sequence
from typing import NamedTuple

from fedrobust import seeds
from fedrobust.agents.context import to_sample
from fedrobust.agents.episode import Author, Episode
from fedrobust.agents.policies import Policy
from fedrobust.agents.replies import Reply, parse_local_reply
from fedrobust.agents.settings import Agent
from fedrobust.data.samples import turn
from fedrobust.identity.signing import digest
from fedrobust.lora.state_dicts import Tensors, encode
from fedrobust.training.generation import generate_turns, windowed_prompt
from fedrobust.training.learner import Learner
from fedrobust.training.streams import Stream


class _Memory(NamedTuple):
    """An episode's key-value cache, which is valid only for the adapter that filled it."""

    author: Author
    stream: Stream


class LocalPolicy(Policy):
    """Generates the turns of many episodes in one batch. Call ``with_adapter`` before using it."""

    batched = True

    def __init__(self, learner: Learner, settings: Agent, temperature: float = 0, seed: int = 0):
        self._learner = learner
        self._settings = settings
        self._temperature = temperature
        self._seed = seed

    def with_adapter(self, adapter: Tensors, version: int | None = None) -> "LocalPolicy":
        """Switch to ``adapter``, also for the episodes that are under way. Return this policy."""
        self._adapter = adapter
        self.author = Author("model", digest(encode(adapter)), version)
        return self

    def act(self, episodes: Sequence[Episode]) -> list[Reply]:
        learner = self._learner
        max_new_tokens = min(self._settings.max_tokens, learner.max_length // 2)
        # A prompt may be as long as in training, if the model's context also holds the answer.
        max_prompt_tokens = min(learner.max_length, learner.context_length - max_new_tokens)
        reserved_tokens = learner.max_length - max_prompt_tokens

        prompts = []
        for episode in episodes:
            # The prompt is cut from a whole training row, so that its tokens are as in training.
            # A row needs an answer. Any text will do, since ``windowed_prompt`` drops it.
            messages = [*episode.context.messages, turn("assistant", "a")]
            sample = to_sample(messages, episode.tools, schemas=self._settings.schemas)
            prompts.append(windowed_prompt(learner, sample, reserved_tokens))
        streams = [self._stream_for_turn(episode) for episode in episodes]
        texts = generate_turns(
            learner, self._adapter, prompts, streams, max_new_tokens, self._temperature
        )
        return [
            parse_local_reply(text, prompt, learner.encoder, episode.tools)
            if episode.tools
            else Reply(learner.encoder.chat.answer_in(text))
            for text, prompt, episode in zip(texts, prompts, episodes, strict=True)
        ]

    def _stream_for_turn(self, episode: Episode) -> Stream:
        """The episode's cache, with a random generator that depends only on which turn this is."""
        if episode.memory is None or episode.memory.author != self.author:
            episode.memory = _Memory(self.author, Stream())
        stream: Stream = episode.memory.stream
        stream.rng = seeds.generator(self._seed, episode.task, episode.attempt, episode.turns)
        return stream
