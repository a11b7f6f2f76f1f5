"""Use a tuned model: ask it, score it on a file, or export it for plain transformers."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any

import transformers
from safetensors import SafetensorError

from fedrobust import files
from fedrobust.api.stored import StoredAdapter
from fedrobust.data.chat.template import FALLBACK_TEMPLATE
from fedrobust.data.samples import Message, Sample, turn, wanted
from fedrobust.errors import InputError, first_line
from fedrobust.federation import model_cards
from fedrobust.ledger.verification import ADAPTER
from fedrobust.lora.folder import CONFIG
from fedrobust.lora.state_dicts import Tensors
from fedrobust.outputs import require_new_folder
from fedrobust.progress import Progress
from fedrobust.settings import MAX_BYTES, read_text
from fedrobust.training.evaluation import Evaluator, graded_answers, scoring_notes
from fedrobust.training.generation import Generated, generate_answers
from fedrobust.training.learner import Learner
from fedrobust.training.loading import model_file
from fedrobust.training.lora import merged
from fedrobust.training.metrics import PREFERENCE
from fedrobust.training.settings import LoraSettings, ModelSettings

_LONGEST = 32_768
"""Tokens in a prompt, where the model's context is no shorter. Training's length does not apply."""
_BATCH_SIZE = 4
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


@dataclass(frozen=True)
class TunedModel:
    """A base model and its adapter. Decoding is greedy."""

    learner: Learner
    adapter: Tensors

    @staticmethod
    def at(path: Path, base: str | None) -> "TunedModel":
        """``path`` is a run, a PEFT folder, or a whole model's folder, such as an export."""
        if _is_whole_model(path):
            whole = ModelSettings(name=str(path.absolute()), max_length=_LONGEST)
            learner = Learner(whole, LoraSettings(top_layers=1))
            return TunedModel(learner, learner.initial(0))  # a fresh adapter changes nothing
        stored = StoredAdapter.to_serve(path)
        learner = stored.load(base, max_length=_LONGEST, cache_mb=0)
        return TunedModel(learner, stored.adapter(learner))

    def answer(
        self, messages: Sequence[Message], max_new_tokens: int, *, think: bool = False
    ) -> Generated:
        """The next turn. A conversation that is too long is refused, and never cut."""
        asked = _asked(messages, think=think)
        tokens, limit = self.learner.encoder.encode(asked), self.learner.max_length
        if len(tokens.ids) > limit:
            raise InputError(
                f"The conversation has {tokens.answer_start:,} tokens, which leaves no room for an "
                f"answer within the limit of {limit:,}. Shorten it."
            )
        return generate_answers(self.learner, self.adapter, [asked], max_new_tokens)[0]

    def why_cut(self, messages: Sequence[Message], max_new_tokens: int, *, think: bool) -> str:
        """For people, when ``answer`` with these arguments has not ended."""
        prompt_tokens = self.learner.encoder.encode(_asked(messages, think=think)).answer_start
        if prompt_tokens + max_new_tokens < self.learner.positions:
            return f"The answer was cut at {max_new_tokens:,} tokens. Raise --max-tokens for more."
        return (
            f"The answer was cut where it filled the model's context of {self.learner.positions:,} "
            "tokens. A shorter conversation leaves it more room."
        )

    def evaluate(
        self, rows: Sequence[Sample], metric: str, progress: Progress
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The figures over all of ``rows``, and each row's answer and score."""
        read = Evaluator(self.learner, rows, _BATCH_SIZE).score(self.adapter, progress)
        answers, scores = graded_answers(self.learner, self.adapter, rows, metric, progress)
        figures: dict[str, Any] = {"loss": read.loss, "accuracy": read.accuracy, "metric": metric}
        figures["notes"] = [] if metric == PREFERENCE else scoring_notes(self.learner, rows)
        rows = (
            [r for r in rows if r.is_preference] if metric == PREFERENCE else wanted(rows) or rows
        )
        each = [
            {"prompt": row.prompt, "expected": row.answer, "answer": answer, "score": score}
            for row, answer, score in zip_longest(rows, answers, scores)
        ]
        return figures | {"score": fmean(scores), "rows": len(rows)}, each


def export(path: Path, out: Path, base: str | None, dtype: str) -> None:
    """Write the base model with the adapter merged in. ``out`` appears whole, or not at all."""
    stored = StoredAdapter.to_serve(path)
    if stored.history and stored.history.roster:
        raise InputError(
            f"{stored.folder} is a coordinator's run. Its shared adapter holds what any member "
            f"taught it, which may be a backdoor, so each member should export its personal/. To "
            f"export the shared adapter all the same, name {stored.folder / ADAPTER}, which is "
            "there once the run has finished."
        )
    require_new_folder(out)
    learner = stored.load(base, dtype=dtype, device="cpu")
    learner.load_adapter(stored.adapter(learner))
    tokenizer, config = learner.encoder.tokenizer, learner.peft_config()
    if learner.encoder.chat.fallback:
        tokenizer.chat_template = FALLBACK_TEMPLATE
    model = merged(learner.model)
    model.generation_config = transformers.GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=sorted(learner.encoder.stops),
        pad_token_id=tokenizer.eos_token_id
        if tokenizer.pad_token is None
        else tokenizer.pad_token_id,
    )
    processor = _processor_files(learner)
    card = model_cards.merged_card(config, dtype, _adapter_card(stored))
    transformers.logging.disable_progress_bar()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=out.parent) as scratch:
            model.save_pretrained(partial := Path(scratch, "model"))
            tokenizer.save_pretrained(partial)
            for file in processor:
                shutil.copyfile(file, partial / file.name)
            model_cards.write_card(partial, card)
            partial.replace(out)
    except (OSError, SafetensorError) as error:
        raise files.storage_error(out, first_line(error), full=False) from None


def _processor_files(learner: Learner) -> list[Path]:
    """A multimodal model's, without which servers cannot load it."""
    base, config = learner.settings[0], learner.model.config
    if config.get_text_config() is config:
        return []
    found = (model_file(base.name, base.revision, name) for name in _PROCESSOR_FILES)
    return [path for path in found if path]


def _asked(messages: Sequence[Message], *, think: bool) -> Sample:
    asked = Sample([*messages, turn("assistant", "?")])
    return asked.thinking() if think else asked


def _is_whole_model(path: Path) -> bool:
    return os.path.isfile(path / "config.json") and not (path / CONFIG).exists()  # noqa: PTH113


def _adapter_card(stored: StoredAdapter) -> str:
    if stored.history:
        return model_cards.run_card(stored.history.start, stored.history.summary())
    path = stored.folder / model_cards.CARD
    return read_text(path, "a model card", MAX_BYTES) if path.is_file() else ""
