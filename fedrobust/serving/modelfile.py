"""Write the Modelfile from which Ollama creates a model.

Ollama's chat templates are in Go's language, and it replaces a model's own with the nearest that it
knows. That would drop a default system prompt, for one. So the model's template is run on trial
conversations, and the text that it writes between turns is put into a Go template.
"""

import string
from contextlib import suppress

from fedrobust.data.chat.masking import Chat
from fedrobust.data.samples import Sample, turn
from fedrobust.errors import InputError
from fedrobust.serving.gguf_vocabulary import OTHER_WAY

_START = "start"
_USUAL_CHAT = ("user", "assistant", "user")
_OTHER_CHATS = (
    ("system", "user"),
    ("assistant", "user"),
    ("system", "assistant", "user"),
    ("user", "assistant", "system", "user"),
    ("user", "system", "assistant", "user"),
)
"""With these, any role follows any other. Ollama joins turns of one role that are adjacent."""
_TRIAL_TEXT = "TrialTurn"
_PLAIN_CHARACTERS = frozenset(string.ascii_letters + string.digits + " <>|_-.,:#/[]")
"""These mean nothing in a Modelfile's quoted text, nor in a Go string."""


def modelfile(chat: Chat, gguf_name: str) -> str:
    """The Modelfile for the file ``gguf_name`` beside it. As in ``evaluate``, it is greedy."""
    return (
        f"FROM ./{gguf_name}\n"
        "PARAMETER temperature 0\n"
        "PARAMETER repeat_penalty 1\n"
        f'TEMPLATE """{_go_template(chat)}"""\n'
    )


def _go_template(chat: Chat) -> str:
    """Before each turn, write what the model's template does between that role and the last."""
    text_between: dict[tuple[str, str], str] = {}
    for roles in (_USUAL_CHAT, *_OTHER_CHATS):
        with suppress(InputError):  # a template may refuse some orders of roles
            texts = _text_around_turns(chat, roles)
            for last_role, role, text in zip((_START, *roles), roles, texts, strict=False):
                text_between.setdefault((last_role, role), text)
    before_answer = _text_around_turns(chat, _USUAL_CHAT)[-1]

    lines = [f'{{{{- $last := "{_START}" }}}}', "{{- range .Messages }}"]
    for (last_role, role), text in text_between.items():
        condition = f'and (eq $last "{last_role}") (eq .Role "{role}")'
        lines.append(f"{{{{- if {condition} }}}}{_go_text(text)}{{{{ end }}}}")
    lines += ["{{- .Content }}{{ $last = .Role }}", f"{{{{- end }}}}{_go_text(before_answer)}"]
    return "\n".join(lines)


def _text_around_turns(chat: Chat, roles: tuple[str, ...]) -> list[str]:
    """Render the prompt for turns of these roles, and split it at their contents."""
    turns = [turn(role, _TRIAL_TEXT) for role in (*roles, "assistant")]
    *prompt_pieces, _ = chat.render(Sample(turns)).pieces
    prompt = "".join(piece.text for piece in prompt_pieces)
    if prompt.count(_TRIAL_TEXT) != len(roles):
        raise InputError(
            "The model's chat template repeats a turn or leaves one out, so it cannot be written "
            f"for Ollama. {OTHER_WAY}"
        )
    return prompt.split(_TRIAL_TEXT)


def _go_text(text: str) -> str:
    """A Go action that writes ``text``, in which nothing can end the string or the template."""
    return f'{{{{ "{"".join(map(_escaped, text))}" }}}}'


def _escaped(character: str) -> str:
    if character in _PLAIN_CHARACTERS:
        return character
    if character == "\n":
        return r"\n"
    return "".join(rf"\x{byte:02x}" for byte in character.encode())
