"""Which tokens are trained under each real chat template that TRL ships."""

import itertools
import re
from collections import Counter
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from benchmarks.common.measuring import publish, table
from fedrobust.data.samples import Sample, turn
from fedrobust.data.tokens import Encoder
from fedrobust.errors import InputError

METHOD = """\
The {count} templates that TRL {trl} ships, less its rewritten `_training` ones, each on a
byte tokenizer whose control tokens are those that the template spells out. A cell is right if:

- each answer is one trained run, which ends with a control token;
- no system turn, user turn, tool or tool result is trained, and none is missing;
- for plain and multi-turn rows, all before the last answer is the template's own generation prompt;
- the last answer's reasoning is trained, or else a note says that it is not.

Reasoning is tried both in a field and in `<think>` tags. "own" is the template's tool format, and
"tags" is the [tagged form](../../docs/reference/data.md#which-tokens-are-trained)
for one that has none."""

_CONTROL = re.compile(
    r"<[|｜][^<>\s'\"{}]+>|<[^<>\s'\"{}]+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>"
)
_CALLS = [
    {"type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
    for city in ("SAID-Oslo", "SAID-Bergen")
]
_CITY = {"type": "string", "description": "A city."}
_SCHEMA = {"type": "object", "properties": {"city": _CITY}, "required": ["city"]}
_TOOL = {"name": "weather", "description": "READ-tool", "parameters": _SCHEMA}
_FIRST = [turn("user", "READ-1"), turn("assistant", "SAID-1")]
_ASKED, _SAID = turn("user", "READ-2"), turn("assistant", "SAID-2")

SAMPLES = {
    "plain": [Sample(_FIRST)],
    "multi-turn": [Sample([*_FIRST, _ASKED, _SAID])],
    "reasoning": [
        Sample([turn("system", "READ-0"), *_FIRST, _ASKED, _SAID | {"reasoning_content": "WHY"}]),
        Sample([_ASKED, turn("assistant", "<think>WHY</think>SAID-2")]),
        Sample([_FIRST[0], turn("assistant", "<think>\nHM\n</think>\n\nSAID-1"), _ASKED, _SAID]),
    ],
    "tools": [
        Sample(
            [
                turn("user", "READ-1"),
                turn("assistant", "") | {"tool_calls": _CALLS[:count]},
                *(turn("tool", f"READ-result{at}") for at in range(count)),
                *[turn("assistant", "SAID-1"), _ASKED, _SAID][:more],
            ],
            [{"type": "function", "function": _TOOL}],
        )
        for count, more in ((1, 1), (1, 3), (2, 3))
    ],
}
"""Every word that begins ``SAID`` must be trained, and none that begins ``READ``."""


def templates() -> dict[str, str]:
    folder = Path(str(distribution("trl").locate_file("trl/chat_templates")))
    paths = (path for path in sorted(folder.glob("*.jinja")) if "training" not in path.stem)
    return {path.stem: path.read_text() for path in paths}


def tokenizer_for(template: str) -> Any:
    bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocabulary = {byte: index for index, byte in enumerate(sorted(bytewise.alphabet()))}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = bytewise, tokenizers.decoders.ByteLevel()
    core.add_special_tokens(sorted({*_CONTROL.findall(template), "<end_of_utterance>"}))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def spans(encoder: Encoder, sample: Sample) -> tuple[list[str], list[str]]:
    """The runs of text that are not trained, and those that are."""
    tokens = encoder.encode(sample)
    runs = itertools.groupby(enumerate(tokens.ids), lambda pair: pair[0] in tokens.trained)
    texts = [encoder.tokenizer.decode([token for _, token in run]) for _, run in runs]
    return texts[::2], texts[1::2]


def fault(encoder: Encoder, kind: str, sample: Sample) -> str | None:
    """What is wrong with the tokens that ``sample`` trains."""
    (read, said), tokenizer = spans(encoder, sample), encoder.tokenizer
    words = re.findall(r"(?:READ|SAID)-\w+", sample.to_json())
    for word in words:
        if (word in "".join(said), word in "".join(read)) != ("SAID" in word, "READ" in word):
            return f"{word} is on the wrong side"
    controls = tuple(each.content for each in tokenizer.added_tokens_decoder.values())
    if not all(run.endswith(controls) and "SAID" in run for run in said):
        return "an answer does not end with a control token"
    if "WHY" in sample.to_json() and "WHY" not in said[-1]:
        return None if encoder.encode(sample).left_out else "the reasoning is lost"
    if kind in ("plain", "multi-turn"):
        asked = encoder.chat.dialect.to_template_fields(sample.messages[:-1])
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
        before = "".join(itertools.chain(*zip(read, [*said[:-1], ""], strict=True)))
        if before != prompt:
            return "the prompt is not the generation prompt"
    return None


def verdicts(template: str) -> dict[str, str]:
    """By kind of row. A verdict that begins with "wrong" is a fault."""
    try:
        encoder = Encoder(tokenizer_for(template))
    except InputError as refusal:
        return dict.fromkeys(SAMPLES, f"refused: {refusal}")
    found = {}
    for kind, samples in SAMPLES.items():
        try:
            faults = [each for sample in samples if (each := fault(encoder, kind, sample))]
        except InputError as refusal:
            found[kind] = f"refused: {refusal}"
            continue
        found[kind] = f"wrong: {faults[0]}" if faults else "right"
        if not faults and kind == "tools":
            found[kind] += ", own" if encoder.chat.dialect.has_tool_format else ", tags"
        elif not faults and "the reasoning" in encoder.encode(samples[0]).left_out:
            found[kind] += ", with a note"
    return found


def main() -> None:
    results = {name: verdicts(template) for name, template in templates().items()}
    counts = {kind: Counter(own[kind] for own in results.values()) for kind in SAMPLES}
    totals = ("; ".join(f"{n} {what}" for what, n in own.most_common()) for own in counts.values())
    rows = [["**All**", *totals], *([name, *own.values()] for name, own in results.items())]
    publish(
        "chat-templates",
        "Chat templates",
        METHOD.format(count=len(results), trl=version("trl")),
        table(["Template", *map(str.capitalize, SAMPLES)], rows),
    )


if __name__ == "__main__":
    main()
