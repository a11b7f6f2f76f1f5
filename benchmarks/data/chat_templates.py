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
_QUESTION_1 = turn("user", "READ-1")
_ANSWER_1 = turn("assistant", "SAID-1")
_QUESTION_2 = turn("user", "READ-2")
_ANSWER_2 = turn("assistant", "SAID-2")


def _tool_sample(calls: int, later_turns: list[Any]) -> Sample:
    messages = [_QUESTION_1, turn("assistant", "") | {"tool_calls": _CALLS[:calls]}]
    messages += [turn("tool", f"READ-result{index}") for index in range(calls)]
    return Sample([*messages, *later_turns], [{"type": "function", "function": _TOOL}])


SAMPLES = {
    "plain": [Sample([_QUESTION_1, _ANSWER_1])],
    "multi-turn": [Sample([_QUESTION_1, _ANSWER_1, _QUESTION_2, _ANSWER_2])],
    "reasoning": [
        Sample(
            [
                turn("system", "READ-0"),
                _QUESTION_1,
                _ANSWER_1,
                _QUESTION_2,
                _ANSWER_2 | {"reasoning_content": "WHY"},
            ]
        ),
        Sample([_QUESTION_2, turn("assistant", "<think>WHY</think>SAID-2")]),
        Sample(
            [
                _QUESTION_1,
                turn("assistant", "<think>\nHM\n</think>\n\nSAID-1"),
                _QUESTION_2,
                _ANSWER_2,
            ]
        ),
    ],
    "tools": [
        _tool_sample(calls=1, later_turns=[_ANSWER_1]),
        _tool_sample(calls=1, later_turns=[_ANSWER_1, _QUESTION_2, _ANSWER_2]),
        _tool_sample(calls=2, later_turns=[_ANSWER_1, _QUESTION_2, _ANSWER_2]),
    ],
}
"""Every word that begins ``SAID`` must be trained, and none that begins ``READ``."""


def templates() -> dict[str, str]:
    """Read TRL's chat templates, by name."""
    folder = Path(str(distribution("trl").locate_file("trl/chat_templates")))
    paths = (path for path in sorted(folder.glob("*.jinja")) if "training" not in path.stem)
    return {path.stem: path.read_text() for path in paths}


def tokenizer_for(template: str) -> Any:
    """Make a byte tokenizer, with the control tokens that ``template`` spells out."""
    bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocabulary = {byte: index for index, byte in enumerate(sorted(bytewise.alphabet()))}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer = bytewise
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(sorted({*_CONTROL.findall(template), "<end_of_utterance>"}))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def spans(encoder: Encoder, sample: Sample) -> tuple[list[str], list[str]]:
    """The runs of text that are not trained, and those that are."""
    tokens = encoder.encode(sample)
    texts = []
    for _, run in itertools.groupby(enumerate(tokens.ids), lambda pair: pair[0] in tokens.trained):
        texts.append(encoder.tokenizer.decode([token for _, token in run]))
    return texts[::2], texts[1::2]


def find_fault(encoder: Encoder, kind: str, sample: Sample) -> str | None:
    """Say what is wrong with the tokens that ``sample`` trains, if anything is."""
    untrained, trained = spans(encoder, sample)
    tokenizer = encoder.tokenizer
    for word in re.findall(r"(?:READ|SAID)-\w+", sample.to_json()):
        right_side, wrong_side = (trained, untrained) if "SAID" in word else (untrained, trained)
        if word not in "".join(right_side) or word in "".join(wrong_side):
            return f"{word} is on the wrong side"

    controls = tuple(token.content for token in tokenizer.added_tokens_decoder.values())
    if not all(run.endswith(controls) and "SAID" in run for run in trained):
        return "an answer does not end with a control token"

    if "WHY" in sample.to_json() and "WHY" not in trained[-1]:
        return None if encoder.encode(sample).left_out else "the reasoning is lost"

    if kind in ("plain", "multi-turn"):
        turns = encoder.chat.dialect.to_template_fields(sample.messages[:-1])
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        exchanges = zip(untrained, [*trained[:-1], ""], strict=True)
        before_last_answer = "".join(question + answer for question, answer in exchanges)
        if before_last_answer != prompt:
            return "the prompt is not the generation prompt"
    return None


def verdicts(template: str) -> dict[str, str]:
    """Judge a template on each kind of row. A verdict that begins with "wrong" is a fault."""
    try:
        encoder = Encoder(tokenizer_for(template))
    except InputError as refusal:
        return dict.fromkeys(SAMPLES, f"refused: {refusal}")
    return {kind: _judge_kind(encoder, kind) for kind in SAMPLES}


def _judge_kind(encoder: Encoder, kind: str) -> str:
    samples = SAMPLES[kind]
    try:
        faults = [find_fault(encoder, kind, sample) for sample in samples]
    except InputError as refusal:
        return f"refused: {refusal}"
    for fault in faults:
        if fault:
            return f"wrong: {fault}"
    if kind == "tools":
        return "right, own" if encoder.chat.dialect.has_tool_format else "right, tags"
    if "the reasoning" in encoder.encode(samples[0]).left_out:
        return "right, with a note"
    return "right"


def main() -> None:
    results = {name: verdicts(template) for name, template in templates().items()}
    totals = []
    for kind in SAMPLES:
        counts = Counter(by_kind[kind] for by_kind in results.values())
        totals.append("; ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    rows = [["**All**", *totals]]
    rows += [[name, *by_kind.values()] for name, by_kind in results.items()]
    publish(
        "chat-templates",
        "Chat templates",
        METHOD.format(count=len(results), trl=version("trl")),
        table(["Template", *map(str.capitalize, SAMPLES)], rows),
    )


if __name__ == "__main__":
    main()
