"""One base model that trains any number of adapters."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from torch import Tensor

from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Tokens
from fedrobust.lora.publishing import FOUR_BIT
from fedrobust.lora.state_dicts import Tensors, factor_pairs
from fedrobust.progress import TRAINING, Progress, silent
from fedrobust.training import devices
from fedrobust.training.batches import Batch, Batches, trained_as
from fedrobust.training.checkpointing import set_checkpointed
from fedrobust.training.forward import Forward, may_pack
from fedrobust.training.gradients import Gradients, Loss
from fedrobust.training.loading import (
    load_model,
    placement_of,
    positions,
    usable_length,
)
from fedrobust.training.lora import attach, fresh_adapter, loaded_adapter, peft_config, read_start
from fedrobust.training.loss_scaling import LossScale
from fedrobust.training.margins import LogRatios
from fedrobust.training.memory import Footprint
from fedrobust.training.objectives import AUTO, rows_for
from fedrobust.training.replaced_weights import replace_weights
from fedrobust.training.replicas import Group, Replicas
from fedrobust.training.revisions import revision_of
from fedrobust.training.settings import LoraSettings, ModelSettings, TrainSettings
from fedrobust.training.stacked import Job, StackedTrainer, adamw
from fedrobust.training.tokenizers import load_tokenizer, template_to_save
from fedrobust.training.vocabulary import encoder_for


class Learner:
    """Holds no state between calls but a cache: every method is given the adapter to use.

    Dropout stays off, so that training is repeatable and the lower layers' output can be reused.
    """

    def __init__(self, model: ModelSettings, lora: LoraSettings, *, trains: bool = True) -> None:
        """Unless it ``trains``, ``model.adapter`` may also replace weights, such as embeddings."""
        self.settings, self.placement = (model, lora), placement_of(model)
        self._start = None if model.adapter is None else read_start(model.adapter, trains=trains)
        tokenizer = load_tokenizer(model.name, model.revision, model.adapter)
        self.revision = revision_of(model.name, model.revision)
        self.model = load_model(model)
        if self._start:
            replace_weights(self.model, self._start)
        self.factors = attach(self.model, lora, self._start)
        head_is_tuned = hasattr(self.model.get_output_embeddings(), "lora_A")
        self.encoder = encoder_for(tokenizer, self.model, head_is_tuned=head_is_tuned)
        # The base model's own settings may sample or penalise repeats, which changes its answers.
        self.model.generation_config = transformers.GenerationConfig()
        self.max_length = usable_length(self.model, model)
        self.positions = positions(self.model) or self.max_length
        self.forward = Forward(self.model, model.cache_mb << 20, compiles=model.compile)
        self.margins = LogRatios(self.model, self.forward)
        self._gradients = Gradients(self.forward, self.margins, self.max_length)
        self.progress: Progress = silent
        """Told of each step."""
        self._replicas = None
        if others := self.placement.replicas:
            alike = model.model_copy(update={"dtype": devices.dtype_name(self.placement.dtype)})
            self._replicas = Replicas(alike, lora, [*self.placement.own, *others])

    def initial(self, seed: int) -> dict[str, Tensor]:
        if self._start is None:
            return fresh_adapter(self.factors, seed)
        return loaded_adapter(self.factors, self._start, self.settings[1].scale)

    @cached_property
    def base(self) -> Tensors:
        """The adapter that changes nothing. It takes no memory."""
        return {key: torch.zeros(()).expand(factor.shape) for key, factor in self.factors.items()}

    def frozen(self, seed: int) -> dict[str, Tensor]:
        """The factors of the first adapter that are neither trained nor sent."""
        first = self.initial(seed) if self.settings[1].freeze_a else {}
        return {key: first[key] for key in factor_pairs(first)}

    def peft_config(self) -> dict[str, Any]:
        model, lora = self.settings
        config = peft_config(self.model, self.factors, lora.scale, model.name, self.revision)
        return config | {FOUR_BIT: True} if model.four_bit else config

    def template(self) -> str | None:
        """The chat template to save beside its adapters, if the base model's is not the one."""
        model = self.settings[0]
        return template_to_save(self.encoder.tokenizer, model.name, model.revision)

    def use_template(self, template: str | None) -> None:
        """Go on with the template that a stored run recorded. None is the base model's."""
        if template != self.template():
            model, stops = self.settings[0], self.encoder.stops
            tokenizer = load_tokenizer(model.name, model.revision)
            tokenizer.chat_template = template or tokenizer.chat_template
            self.encoder = encoder_for(tokenizer, self.model)
            self.encoder.stops |= stops

    def windows(self, sample: Sample) -> list[Tokens]:
        return list(self.encoder.encode(sample).windows(self.max_length))

    def batches(
        self, samples: Sequence[Sample], size: int, seed: int, objective: str = AUTO
    ) -> Batches:
        encoded, pads = self._encoded(samples, objective), not (self.forward.packs or self.joins)
        return Batches(encoded, self.max_length, size, seed, by_length=pads)

    @property
    def joins(self) -> bool:
        """Whether rows of any allowed length can lie end to end."""
        return self.forward.joins and may_pack(self.model, self.max_length)

    def sequences(self, sample: Sample, objective: str) -> tuple[Tokens, ...]:
        """All that ``objective`` trains one row as."""
        rows = self._encoded([sample], objective)
        return tuple(each for row in rows for each in trained_as(row, self.max_length))

    def _encoded(self, samples: Sequence[Sample], objective: str) -> list[Tokens]:
        encoder, limit = self.encoder, self.max_length
        return [
            encoder.preference(row, limit) if row.is_preference else encoder.encode(row)
            for row in rows_for(objective, samples)
        ]

    def fits(self, adapter: Tensors) -> bool:
        shapes = {key: tensor.shape for key, tensor in adapter.items()}
        return shapes == {key: factor.shape for key, factor in self.factors.items()}

    def load_adapter(self, adapter: Tensors) -> None:
        with torch.no_grad():
            for key, factor in self.factors.items():
                factor.copy_(adapter[key], non_blocking=factor.is_cuda)

    def train_all(self, jobs: Sequence[Job], settings: TrainSettings) -> list[dict[str, Tensor]]:
        """``train`` for each job, and for all at once where that is faster."""
        self.set_checkpointing(on=False)
        trained = (
            self.stacked.train(jobs, settings, self.progress) if self.stacks and jobs else None
        )
        return trained or [self.train(*job, settings) for job in jobs]

    @property
    def on_gpu(self) -> bool:
        return self.model.device.type != "cpu"

    @property
    def stacks(self) -> bool:
        """Whether many adapters train in one batch, which needs the model on one device."""
        return self.on_gpu and not (self._replicas or self.placement.own[1:])

    @cached_property
    def stacked(self) -> StackedTrainer:
        lora = self.settings[1]
        return StackedTrainer(self.model, self.factors, lora.scale, freeze_a=lora.freeze_a)

    def train(
        self,
        adapter: Tensors,
        batches: Sequence[Batch],
        settings: TrainSettings,
        held: Tensors | None = None,
    ) -> dict[str, Tensor]:
        """Take AdamW steps from ``adapter``. Entries that are true in ``held`` do not move."""
        turn = (adapter, batches, settings, held)
        with self._replicas.turn(*turn) if self._replicas else nullcontext() as group:
            self.take_steps(*turn, group)
        return {key: factor.detach().to("cpu", copy=True) for key, factor in self.factors.items()}

    def take_steps(
        self,
        adapter: Tensors,
        batches: Sequence[Batch],
        settings: TrainSettings,
        held: Tensors | None,
        group: Group | None,
    ) -> None:
        """What every process of a ``group`` does for ``train``."""
        self.load_adapter(adapter)
        self.set_checkpointing(on=settings.checkpointing)
        frozen = factor_pairs(self.factors) if self.settings[1].freeze_a else {}
        for key, factor in self.factors.items():
            factor.requires_grad_(key not in frozen)
        trained = {key: factor for key, factor in self.factors.items() if key not in frozen}
        optimiser, loss_scale = adamw(trained.values(), settings), LossScale(self.model.dtype)
        self._gradients.most_tokens = self.pass_tokens(checkpointing=settings.checkpointing)
        rows = group.rows if group else slice(None)
        losses = [self._gradients.loss(batch, settings.objective, rows) for batch in batches]

        def backward(step: Sequence[Loss], scale: float) -> list[Tensor]:
            self._gradients.accumulate(step, scale, optimiser.zero_grad)
            if group:
                group.sum_gradients(list(trained.values()))
            return [factor.grad for factor in trained.values() if factor.grad is not None]

        for first in range(0, len(batches), settings.accumulation):
            step = losses[first : first + settings.accumulation]
            loss_scale.backpropagate(partial(backward, step))
            for key, factor in trained.items():
                if factor.grad is not None and settings.proximal:
                    factor.grad += settings.proximal * (factor.detach() - adapter[key].to(factor))
                if factor.grad is not None and held is not None:
                    factor.grad.masked_fill_(held[key].to(factor.device), 0)
            optimiser.step()
            self.progress(TRAINING, first + len(step), len(batches))
        optimiser.zero_grad()

    def pass_tokens(self, *, checkpointing: bool) -> float:
        """A CPU's passes do not follow its free memory, so that its results repeat to the bit."""
        if not self.on_gpu:
            return math.inf
        free = len(self.placement.own) * min(map(devices.free_bytes, self.placement.own))
        footprint = Footprint.of(self.model)
        return footprint.pass_tokens(free, self.model.dtype, checkpointing=checkpointing)

    def set_checkpointing(self, *, on: bool) -> None:
        for layer in self.forward.layers:
            is_tuned = any("lora_" in name for name, _ in layer.named_parameters())
            set_checkpointed(layer, on=on and is_tuned)
