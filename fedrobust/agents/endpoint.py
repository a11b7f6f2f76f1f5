"""A policy behind an OpenAI-compatible chat endpoint, such as vLLM's or llama.cpp's.

The server may belong to another organisation, so the size and duration of its answers are limited.
"""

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
from fedrobust.agents.replies import Reply, parse_arguments, parse_json, parse_reply
from fedrobust.data.samples import Message
from fedrobust.errors import FedrobustError, InputError, first_line, quote

_RETRY_PAUSES = (0.5, 2.0, 8.0)
"""The seconds before each new try, after an error that may pass."""
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TIMEOUT_SECONDS = 600
_MAX_REQUESTED_PAUSE_SECONDS = 600
"""For one request, the total of the pauses that the server may ask for with ``Retry-After``."""
_MAX_RESPONSE_BYTES = 4 << 20
_MAX_CHARACTERS_PER_TOKEN = 32
_CHARACTERS_ALWAYS_ALLOWED = 32_768

_CUT_OFF = Reply("", (Call(CUT),))


class Endpoint(Policy):
    """Asks a server for each turn. Episodes ask at the same time, and the server batches them."""

    def __init__(
        self, url: str, model: str, key_variable: str, temperature: float, max_tokens: int
    ) -> None:
        """``key_variable`` names the environment variable that holds the API key, if any."""
        self.author = Author(f"endpoint {model}")
        self._url = f"{url.rstrip('/').removesuffix('/chat/completions')}/chat/completions"
        self._options = {"model": model, "temperature": temperature, "max_tokens": max_tokens}
        self._key_variable = key_variable
        self._max_characters = max(
            _CHARACTERS_ALWAYS_ALLOWED, _MAX_CHARACTERS_PER_TOKEN * max_tokens
        )
        # After the server has asked for too long a pause, requests fail at once until it is over.
        self._paused_until = 0.0
        self._pause_message = ""

        key = os.environ.get(key_variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{key_variable} holds a character that no key has. Copy it again.")
        headers = {"Accept-Encoding": "identity"}  # a compressed answer can unpack to any size
        if key:
            headers["Authorization"] = f"Bearer {key}"
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx.Client(headers=headers, timeout=_TIMEOUT_SECONDS, limits=limits)

    def act(self, episodes: Sequence[Episode]) -> list[Reply]:
        return [self._reply(episode) for episode in episodes]

    def _reply(self, episode: Episode) -> Reply:
        request = self._options | {
            "messages": [_to_api_message(message) for message in episode.context.messages],
            **({"tools": episode.tools} if episode.tools else {}),  # servers refuse an empty list
            "seed": seeds.derive(episode.task, episode.attempt, episode.turns) >> 32,
        }
        response: Any = parse_json(self._post(request))
        try:
            choice = response["choices"][0]
            message = choice["message"]
            if choice.get("finish_reason") == "length":
                return _CUT_OFF
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            calls = [
                Call(str(function["name"]), parse_arguments(function["arguments"]))
                for function in functions
            ]
            text = _text_of(message.get("content"))
        except (LookupError, TypeError, AttributeError):
            raise InputError(
                f"{self._url} did not answer as a chat endpoint does. Check the address, which "
                "usually ends in /v1."
            ) from None
        if len(text) + len(str(functions)) > self._max_characters:  # it has ignored max_tokens
            return _CUT_OFF
        if calls:
            return Reply(text, calls)
        return parse_reply(text, episode.tools)  # the server may have left the calls in the text

    def _post(self, request: dict[str, Any]) -> str:
        """Send a request, and try again after errors that may pass. Return the response's body.

        A pause that the server asks for does not use up one of the tries.
        """
        if time.monotonic() < self._paused_until:  # a team goes on after an error, and asks again
            raise FedrobustError(self._pause_message)
        retry_pauses = iter(_RETRY_PAUSES)
        total_requested = 0.0
        while True:
            requested_pause = 0.0
            try:
                with self._client.stream("POST", self._url, json=request) as response:
                    body = _read_within_limits(response)
            except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
                raise InputError(f"{quote(self._url)}: {error}. Check the address.") from None
            except httpx.HTTPError as error:
                cause = first_line(error)
            else:
                if response.is_success:
                    return body
                cause = f"status {response.status_code}, {quote(body, 200)}"
                self._raise_unless_transient(response.status_code, cause)
                requested_pause = _retry_after(response)

            total_requested += requested_pause
            if total_requested > _MAX_REQUESTED_PAUSE_SECONDS:
                self._pause_message = (
                    f"{self._url} asks for a pause of {requested_pause:,.0f} s: {cause}. Run the "
                    "same command after that to resume, perhaps with a lower --concurrency."
                )
                self._paused_until = time.monotonic() + requested_pause
                raise FedrobustError(self._pause_message)
            pause = requested_pause or next(retry_pauses, None)
            if pause is None:
                raise FedrobustError(
                    f"{self._url} does not answer: {cause}. Start it, and run the same command "
                    "to resume."
                )
            time.sleep(pause)

    def _raise_unless_transient(self, status: int, cause: str) -> None:
        if status in _TRANSIENT_STATUSES:
            return
        if status in (401, 403):
            fix = f"Check the key in {self._key_variable or 'the key_variable that you give it'}"
        else:
            fix = "Check --model, or lower --context"
        raise InputError(f"{self._url} refused the request: {cause}. {fix}.")


def _retry_after(response: httpx.Response) -> float:
    """The seconds that the ``Retry-After`` header asks for. 0 if it is missing or invalid."""
    try:
        return urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except (urllib3.exceptions.InvalidHeader, ValueError):
        return 0.0


def _read_within_limits(response: httpx.Response) -> str:
    """Read a response's body, and give up on one that is too slow or too large."""
    content = bytearray()
    deadline = time.monotonic() + _TIMEOUT_SECONDS  # the client's timeout is only for each read
    for chunk in response.iter_raw():
        content += chunk
        if time.monotonic() > deadline:
            raise httpx.ReadTimeout(f"its answer took over {_TIMEOUT_SECONDS} s")
        if len(content) > _MAX_RESPONSE_BYTES:
            raise InputError(
                f"{response.url} sent over {_MAX_RESPONSE_BYTES >> 20} MiB. Check the address."
            )
    return content.decode(errors="replace")


def _text_of(content: Any) -> str:
    """The text of a message's content, which may be a string, a list of parts, or null."""
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content).strip()
    return (content or "").strip()


def _to_api_message(message: Message) -> Message:
    """The API wants a call's arguments as JSON text, whereas chat templates want an object."""
    calls = []
    for call in message.get("tool_calls", ()):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        calls.append(call | {"function": function})
    return {**message, "tool_calls": calls} if calls else message
