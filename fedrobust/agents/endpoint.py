"""A policy behind an OpenAI-compatible chat endpoint, such as vLLM's or llama.cpp's."""

import json
import os
import time
from collections.abc import Sequence
from typing import Any

import httpx
import urllib3

from fedrobust import seeds
from fedrobust.agents.environments.tools import CUT, Call
from fedrobust.agents.episode import Author, Episode
from fedrobust.agents.policies import Policy
from fedrobust.agents.replies import Reply, arguments_in, plain_json, reply_in
from fedrobust.data.samples import Message
from fedrobust.errors import FedrobustError, InputError, first_line, quote

_PAUSES = (0.5, 2.0, 8.0)
_TIMEOUT_SECONDS, _MOST_PAUSE_SECONDS, _MOST_BYTES = 600, 600, 4 << 20
_MOST_CHARACTERS_IN_A_TOKEN, _ALWAYS_READ = 32, 32_768
_PASSING = (408, 429, 500, 502, 503, 504)
_CUT_OFF = Reply("", (Call(CUT),))


class Endpoint(Policy):
    """Episodes send their requests at the same time, and the server batches them."""

    def __init__(
        self, url: str, model: str, key_variable: str, temperature: float, max_tokens: int
    ) -> None:
        self.author = Author(f"endpoint {model}")
        self._url = f"{url.rstrip('/').removesuffix('/chat/completions')}/chat/completions"
        self._options = {"model": model, "temperature": temperature, "max_tokens": max_tokens}
        self._key_variable, key = key_variable, os.environ.get(key_variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{key_variable} holds a character that no key has. Copy it again.")
        self._longest = max(_ALWAYS_READ, _MOST_CHARACTERS_IN_A_TOKEN * max_tokens)
        self._not_before, self._why_not = 0.0, ""
        headers = {"Accept-Encoding": "identity"}  # a compressed answer can be of any size
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx.Client(headers=headers, timeout=_TIMEOUT_SECONDS, limits=limits)

    def act(self, episodes: Sequence[Episode]) -> list[Reply]:
        return [self._reply(episode) for episode in episodes]

    def _reply(self, episode: Episode) -> Reply:
        request = self._options | {
            "messages": [_as_sent(message) for message in episode.context.messages],
            "tools": episode.tools,
            "seed": seeds.derive(episode.task, episode.attempt, episode.turns) >> 32,
        }
        answer: Any = plain_json(self._posted(request))
        try:
            message = (choice := answer["choices"][0])["message"]
            if choice.get("finish_reason") == "length":
                return _CUT_OFF
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            calls = [Call(str(each["name"]), arguments_in(each["arguments"])) for each in functions]
            parts = content if isinstance(content := message.get("content"), list) else []
            text = (
                "".join(part.get("text", "") for part in parts) if parts else content or ""
            ).strip()
        except (LookupError, TypeError, AttributeError):
            raise InputError(
                f"{self._url} did not answer as a chat endpoint does. Check the address, which "
                "usually ends in /v1."
            ) from None
        if len(text) + len(str(functions)) > self._longest:  # the server has ignored max_tokens
            return _CUT_OFF
        return Reply(text, calls) if calls else reply_in(text, episode.tools)

    def _posted(self, request: dict[str, Any]) -> str:
        """A pause that the server asks for does not count as a try."""
        if time.monotonic() < self._not_before:  # a team goes on, and asks again
            raise FedrobustError(self._why_not)
        pauses, paused = iter(_PAUSES), 0.0
        while True:
            try:
                with self._client.stream("POST", self._url, json=request) as response:
                    text = _bounded(response)
            except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
                raise InputError(f"{quote(self._url)}: {error}. Check the address.") from None
            except httpx.HTTPError as error:
                cause, asked = first_line(error), 0.0
            else:
                if response.is_success:
                    return text
                cause, asked = self._refusal(response.status_code, text), _retry_after(response)
            if (paused := paused + asked) > _MOST_PAUSE_SECONDS:
                self._why_not = (
                    f"{self._url} asks for a pause of {asked:,.0f} s: {cause}. Run the same "
                    "command after that to resume, perhaps with a lower --concurrency."
                )
                self._not_before = time.monotonic() + asked
                raise FedrobustError(self._why_not)
            if (pause := asked or next(pauses, None)) is None:
                raise FedrobustError(
                    f"{self._url} does not answer: {cause}. Start it, and run the same command "
                    "to resume."
                )
            time.sleep(pause)

    def _refusal(self, status: int, text: str) -> str:
        """The cause of one that may pass. Any other is raised."""
        cause = f"status {status}, {quote(text, 200)}"
        if status in _PASSING:
            return cause
        fix = "Check --model, or lower --context"
        if status in (401, 403):
            fix = f"Check the key in {self._key_variable or 'the key_variable that you give it'}"
        raise InputError(f"{self._url} refused the request: {cause}. {fix}.")


def _retry_after(response: httpx.Response) -> float:
    try:
        return urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except (urllib3.exceptions.InvalidHeader, ValueError):
        return 0.0


def _bounded(response: httpx.Response) -> str:
    content, deadline = bytearray(), time.monotonic() + _TIMEOUT_SECONDS
    for chunk in response.iter_raw():
        content += chunk
        if time.monotonic() > deadline:  # the client's own limit is for each read
            raise httpx.ReadTimeout(f"its answer took over {_TIMEOUT_SECONDS} s")
        if len(content) > _MOST_BYTES:
            raise InputError(
                f"{response.url} sent over {_MOST_BYTES >> 20} MiB. Check the address."
            )
    return content.decode(errors="replace")


def _as_sent(message: Message) -> Message:
    """The API wants arguments as text, where chat templates want objects."""
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return {**message, "tool_calls": calls} if calls else message
