"""Use a tuned model: ask it, score it on a file, or export it for plain transformers.

``cli/use.py`` has the three commands that call this.
"""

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
from fedrobust.data.samples import Message, Sample, turn
from fedrobust.errors import InputError, first_line
from fedrobust.federation import model_cards
from fedrobust.ledger.verification import ADAPTER
from fedrobust.lora.folder import CONFIG
from fedrobust.lora.state_dicts import Tensors
from fedrobust.outputs import require_new_folder
from fedrobust.progress import Progress
from fedrobust.settings import MAX_BYTES, read_text
from fedrobust.training.evaluation import Evaluator, graded_answers, scored_samples, scoring_notes
from fedrobust.training.generation import Generated, generate_answers
from fedrobust.training.learner import Learner
from fedrobust.training.loading import model_file
from fedrobust.training.lora import merge_lora
from fedrobust.training.metrics import PREFERENCE_ACCURACY
from fedrobust.training.settings import LoraSettings, ModelSettings

_MAX_PROMPT_TOKENS = 32_768
"""The limit on a prompt, unless the model's context is shorter. Training's does not apply."""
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
    def load(path: Path, base: str | None) -> "TunedModel":
        """Load a run, a PEFT folder, or a whole model's folder, such as an export.

        ``base`` names the base model, if it is not where the adapter says.
        """
        if _is_whole_model(path):
            settings = ModelSettings(name=str(path.absolute()), max_length=_MAX_PROMPT_TOKENS)
            learner = Learner(settings, LoraSettings(top_layers=1))
            return TunedModel(learner, learner.initial(0))  # a fresh adapter changes nothing
        stored = StoredAdapter.to_serve(path)
        learner = stored.load(base, max_length=_MAX_PROMPT_TOKENS, cache_mb=0)
        return TunedModel(learner, stored.adapter(learner))

    def answer(
        self, messages: Sequence[Message], max_new_tokens: int, *, think: bool = False
    ) -> Generated:
        """Generate the next turn. A conversation that is too long is refused, and never cut."""
        sample = _sample_to_answer(messages, think=think)
        tokens = self.learner.encoder.encode(sample)
        limit = self.learner.max_length
        if len(tokens.ids) > limit:
            raise InputError(
                f"The conversation has {tokens.answer_start:,} tokens, which leaves no room for an "
                f"answer within the limit of {limit:,}. Shorten it."
            )
        return generate_answers(self.learner, self.adapter, [sample], max_new_tokens)[0]

    def why_cut(self, messages: Sequence[Message], max_new_tokens: int, *, think: bool) -> str:
        """Tell the user which limit cut the answer that ``answer`` gave for these arguments."""
        sample = _sample_to_answer(messages, think=think)
        prompt_tokens = self.learner.encoder.encode(sample).answer_start
        if prompt_tokens + max_new_tokens < self.learner.context_length:
            return f"The answer was cut at {max_new_tokens:,} tokens. Raise --max-tokens for more."
        return (
            "The answer was cut where it filled the model's context of "
            f"{self.learner.context_length:,} tokens. A shorter conversation leaves it more room."
        )

    def evaluate(
        self, rows: Sequence[Sample], metric: str, progress: Progress
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Score the model on ``rows``. Returns the overall figures, and each row's result."""
        score = Evaluator(self.learner, rows).score(self.adapter, progress)
        answers, row_scores = graded_answers(self.learner, self.adapter, rows, metric, progress)
        scored_rows: Sequence[Sample]
        if metric == PREFERENCE_ACCURACY:
            scored_rows = [row for row in rows if row.is_preference]
            notes = []
        else:
            scored_rows = scored_samples(rows)
            notes = scoring_notes(self.learner, rows)
        figures = {
            "loss": score.loss,
            "accuracy": score.accuracy,
            "metric": metric,
            "notes": notes,
            "score": fmean(row_scores),
            "rows": len(scored_rows),
        }
        # Preference accuracy generates no answers, so under it each is None.
        row_results = [
            {"prompt": row.prompt, "expected": row.answer, "answer": answer, "score": row_score}
            for row, answer, row_score in zip_longest(scored_rows, answers, row_scores)
        ]
        return figures, row_results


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
    card = model_cards.merged_card(learner.peft_config(), dtype, _adapter_card(stored))
    merge_lora(learner.model)
    learner.model.generation_config = _generation_config(learner)
    if learner.encoder.chat.fallback:
        learner.encoder.tokenizer.chat_template = FALLBACK_TEMPLATE
    _write_model(learner, card, out)


def _generation_config(learner: Learner) -> Any:
    """Settings under which plain transformers decodes greedily, and stops where fedrobust does."""
    tokenizer = learner.encoder.tokenizer
    pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token is None else tokenizer.pad_token_id
    return transformers.GenerationConfig(
        do_sample=False,  # or a pipeline samples, by its own default
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=sorted(learner.encoder.stop_tokens),
        pad_token_id=pad_token_id,
    )


def _write_model(learner: Learner, card: str, out: Path) -> None:
    """Save the model, tokenizer and model card beside ``out``, and then rename that folder."""
    processor_files = _processor_files(learner)
    transformers.logging.disable_progress_bar()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=out.parent) as scratch:
            unfinished = Path(scratch, "model")
            learner.model.save_pretrained(unfinished)
            learner.encoder.tokenizer.save_pretrained(unfinished)
            for file in processor_files:
                shutil.copyfile(file, unfinished / file.name)
            model_cards.write_card(unfinished, card)
            unfinished.replace(out)
    except (OSError, SafetensorError) as error:
        raise files.storage_error(out, first_line(error), full=False) from None


def _processor_files(learner: Learner) -> list[Path]:
    """A multimodal base model's processor files, without which servers cannot load it."""
    config = learner.model.config
    if config.get_text_config() is config:  # a model of text alone
        return []
    base = learner.settings.model
    paths = [model_file(base.name, base.revision, name) for name in _PROCESSOR_FILES]
    return [path for path in paths if path]


def _sample_to_answer(messages: Sequence[Message], *, think: bool) -> Sample:
    """The conversation, with a placeholder where the model's answer will go."""
    sample = Sample([*messages, turn("assistant", "?")])
    return sample.with_thinking_on() if think else sample


def _is_whole_model(path: Path) -> bool:
    return os.path.isfile(path / "config.json") and not (path / CONFIG).exists()  # noqa: PTH113


def _adapter_card(stored: StoredAdapter) -> str:
    """The adapter's model card: made from its run, or read from its folder. It may be empty."""
    if stored.history:
        return model_cards.run_card(stored.history.start, stored.history.summary())
    path = stored.folder / model_cards.CARD
    return read_text(path, "a model card", MAX_BYTES) if path.is_file() else ""
