"""Run a tokenizer's chat template, or the fallback for a model that has none.

A template is a program, and may come from someone else's PEFT folder. transformers runs it in
Jinja's sandbox.
"""

from collections.abc import Sequence
from typing import Any

from fedrobust.data.samples import Message
from fedrobust.errors import first_line

FALLBACK_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for m in messages %}{{ '### ' + m.role | capitalize + ':\\n' + m.content }}"
    "{{ eos_token if m.role == 'assistant' else '' }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
"""For models that have no template. It heads each turn with a line such as ``### User:``."""

_THINKING_VARIABLES = {"enable_thinking": True, "thinking": True}
"""The variables that turn reasoning on, in the templates of models that have both modes."""


class TemplateError(Exception):
    """A template cannot render a conversation. The message says what it does instead."""


def render(
    tokenizer: Any,
    messages: Sequence[Message],
    tools: Sequence[Any] = (),
    *,
    generation_prompt: bool = False,
    thinking: bool = False,
) -> str:
    """Render messages as text. With ``generation_prompt``, it ends where the model would begin."""
    variables = _THINKING_VARIABLES if thinking else {}
    try:
        return tokenizer.apply_chat_template(
            messages,
            tools=list(tools) or None,
            chat_template=None if tokenizer.chat_template else FALLBACK_TEMPLATE,
            add_generation_prompt=generation_prompt,
            tokenize=False,
            **variables,
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise TemplateError(f"it raises {first_line(error)!r}") from error
