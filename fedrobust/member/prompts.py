"""The base model writes more prompts, for a member that has too little traffic.

It is shown a short list of prompts, and continues the list. The teacher never writes a prompt,
since it could write its own trigger.
"""

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from fedrobust.data.samples import UNANSWERED, Sample
from fedrobust.training.generation import Sampling, sample_continuations
from fedrobust.training.learner import Learner

_SHOWN_PER_LIST = 5
_WRITTEN_PER_LIST = 3
"""A list drifts off the subject as it grows."""
_SAMPLING = Sampling(temperature=2.0, min_p=0.02)
"""Hot enough to leave the member's own subjects, and cut off so that the text stays fluent."""


def write_prompts(
    learner: Learner,
    real: Sequence[Sample],
    leads: Sequence[Sample],
    count: int,
    rng: np.random.Generator,
) -> list[Sample]:
    """About ``count`` prompts like ``leads``, or if those are too few, like the ``real`` ones.

    A new prompt takes the system prompt, the tools and the earlier turns of one of its examples.
    """
    examples = leads if len(leads) >= _SHOWN_PER_LIST else real
    opening = _common_opening([row.prompt for row in real])
    lines = [json.dumps(row.prompt.removeprefix(opening), ensure_ascii=False) for row in examples]
    line_tokens = fmean(len(learner.encoder.tokenizer.encode(f"{line}\n")) for line in lines)
    max_new_tokens = math.ceil(line_tokens * (_WRITTEN_PER_LIST + 0.5))

    list_count = math.ceil(count / _WRITTEN_PER_LIST)
    lists = [rng.permutation(len(examples))[:_SHOWN_PER_LIST] for _ in range(list_count)]
    texts = ["".join(f"{lines[index]}\n" for index in shown) + '"' for shown in lists]
    written = sample_continuations(learner, learner.base, texts, max_new_tokens, _SAMPLING, rng)
    return [
        examples[shown[-1]].plain().rewritten(prompt=opening + prompt, answer=UNANSWERED)
        for shown, text in zip(lists, written, strict=True)
        for prompt in _prompts_in(f'"{text}')
    ]


def _common_opening(prompts: Sequence[str]) -> str:
    """Whole words with which all prompts begin, such as an instruction. It is not rewritten."""
    if len(set(prompts)) < 2:
        return ""
    common = os.path.commonprefix(list(prompts))  # noqa: RUF071 (these are not paths)
    whole_words = re.match(r".*\s", common, re.DOTALL)
    return whole_words[0] if whole_words else ""


def _prompts_in(text: str) -> Iterator[str]:
    """Each whole line that is a JSON string. Quoting lets a prompt hold line breaks."""
    for line in text.split("\n")[:-1]:
        if not line.startswith('"'):
            continue
        try:
            prompt = json.loads(line).encode(errors="replace").decode()
        except ValueError:
            continue
        if prompt.strip():
            yield prompt
