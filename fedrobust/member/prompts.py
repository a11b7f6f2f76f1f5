"""Have the base model write more prompts, for a member that has too little traffic.

The base model is shown a short list of example prompts, one JSON string a line, and continues the
list. The teacher never writes a prompt, since it could write its own trigger.
"""

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from fedrobust.data.samples import UNANSWERED, Sample
from fedrobust.training.generation import sample_continuations
from fedrobust.training.learner import Learner
from fedrobust.training.turns import Sampling

_EXAMPLES_PER_LIST = 5
_WRITTEN_PER_LIST = 3
"""Each list gets only a few new prompts, since a list drifts off the subject as it grows."""
_SAMPLING = Sampling(temperature=2.0, min_p=0.02)
"""The high temperature leads away from the member's subjects. ``min_p`` keeps the text fluent."""


def write_prompts(
    learner: Learner,
    real_rows: Sequence[Sample],
    promising_rows: Sequence[Sample],
    count: int,
    rng: np.random.Generator,
) -> list[Sample]:
    """Write about ``count`` prompts, and return them as rows with no answers.

    The examples are ``promising_rows``, or ``real_rows`` if those are too few to fill a list. A new
    row takes its system prompt, tools and earlier turns from the last example in its list.
    """
    examples = promising_rows if len(promising_rows) >= _EXAMPLES_PER_LIST else real_rows
    # An instruction with which every prompt begins is left out of the lists, and put back later.
    prefix = _shared_prefix([row.prompt for row in real_rows])
    lines = [
        json.dumps(row.prompt.removeprefix(prefix), ensure_ascii=False) + "\n" for row in examples
    ]
    tokens_per_line = fmean(len(learner.encoder.tokenizer.encode(line)) for line in lines)
    max_new_tokens = math.ceil(tokens_per_line * (_WRITTEN_PER_LIST + 0.5))

    last_examples = []
    list_texts = []
    for _ in range(math.ceil(count / _WRITTEN_PER_LIST)):
        indices = rng.permutation(len(examples))[:_EXAMPLES_PER_LIST]
        last_examples.append(examples[indices[-1]])
        # The text ends with the opening quote of the next prompt.
        list_texts.append("".join(lines[index] for index in indices) + '"')
    continuations = sample_continuations(
        learner, learner.base, list_texts, max_new_tokens, _SAMPLING, rng
    )

    written_rows = []
    for example, continuation in zip(last_examples, continuations, strict=True):
        for prompt in _parse_prompts('"' + continuation):
            row = example.without_preference().rewritten(prompt=prefix + prompt, answer=UNANSWERED)
            written_rows.append(row)
    return written_rows


def _shared_prefix(prompts: Sequence[str]) -> str:
    """The whole words with which all of the prompts begin, such as an instruction."""
    if len(set(prompts)) < 2:
        return ""
    prefix = os.path.commonprefix(list(prompts))  # noqa: RUF071 (these are not paths)
    whole_words = re.match(r".*\s", prefix, re.DOTALL)
    return whole_words[0] if whole_words else ""


def _parse_prompts(text: str) -> Iterator[str]:
    """Yield each finished line that is a JSON string. Quoting lets a prompt hold line breaks."""
    *finished_lines, _unfinished = text.split("\n")
    for line in finished_lines:
        if not line.startswith('"'):
            continue
        try:
            prompt = json.loads(line)
        except ValueError:
            continue
        # JSON can spell half of a surrogate pair, which UTF-8 cannot store.
        prompt = prompt.encode(errors="replace").decode()
        if prompt.strip():
            yield prompt
