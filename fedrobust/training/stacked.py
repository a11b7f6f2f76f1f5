"""Train many adapters in one batch over one base model, as a simulation on a GPU does.

A GPU is mostly idle in a small model's step, waiting for Python to launch the next kernel. So each
adapter's batch becomes one packed sequence, the frozen weights run on all of them together, and a
batched matrix product adds each adapter's LoRA. Shapes are rounded up to a few sizes, which lets a
step's forward and backward passes be recorded once as a CUDA graph, and replayed.

The *stack* is the one tensor that is optimised. Each of its rows is an adapter, flattened.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedrobust.lora.folder import module_name
from fedrobust.lora.state_dicts import Tensors, factor_pairs
from fedrobust.progress import TRAINING, Progress, silent
from fedrobust.training import devices
from fedrobust.training.batches import Batch, attention_mask, end_to_end, padded, target_ids
from fedrobust.training.budget import MemoryBudget
from fedrobust.training.compiling import replacing_forwards
from fedrobust.training.forward import TRIAL_ROWS, may_pack, reproduces
from fedrobust.training.loss_scaling import LossScale
from fedrobust.training.memory import Footprint
from fedrobust.training.objectives import objective_for, sft
from fedrobust.training.settings import TrainSettings

_MAX_PACK_LENGTH = 1536
"""Attention costs the square of a pack's length, so longer batches are faster one at a time."""
_LENGTH_STEP = 128
"""A pack's length is rounded up to a multiple of this."""
_TRAINED_STEP = 512
"""The number of trained tokens in a pass is rounded up to a multiple of this."""
_TRIAL_LENGTH = 32
_IGNORED_TARGET = -100
"""The target for which ``cross_entropy`` gives no loss."""
_MEMORY_SHARE = 0.25
"""The share of the device's memory that a pass may take."""


class Job(NamedTuple):
    """An adapter, and the batches to train it on."""

    adapter: Tensors
    batches: Sequence[Batch]


class _Inputs(NamedTuple):
    """One batch for each adapter, in a few tensors that are quick to copy to the device."""

    tokens: Tensor
    """The ids, positions and row indices of ``EndToEnd``. Each has a row for every adapter."""
    trained: Tensor
    """Two rows: each trained token's flattened source position, and its id."""
    weights: Tensor
    """Each trained token's weight in its own adapter's mean loss."""

    def to(self, device: torch.device) -> "_Inputs":
        return _Inputs(*(devices.send(tensor, device) for tensor in self))


def adamw(factors: Iterable[Tensor], settings: TrainSettings) -> torch.optim.AdamW:
    """The optimiser of a turn, here and in ``Learner``."""
    betas = (settings.beta1, 0.999)
    return torch.optim.AdamW(factors, settings.learning_rate, betas, weight_decay=0, fused=True)


class StackedTrainer:
    """Takes the steps of ``Learner.train``, within rounding, for several adapters at once."""

    def __init__(
        self, model: Any, factors: Tensors, budget: MemoryBudget, scale: float, *, freeze_a: bool
    ) -> None:
        self._model = model
        self._budget = budget
        self._scale = scale
        self._freeze_a = freeze_a
        self._shapes = {key: factor.shape for key, factor in factors.items()}
        self._sizes = [shape.numel() for shape in self._shapes.values()]
        self._stacks: dict[int, Tensor] = {}
        """By the number of adapters. They are reused, as a graph keeps its tensors' addresses."""
        self._graphs: dict[tuple[int, ...], Callable[[_Inputs], None]] = {}
        """A recorded backward pass for each shape of inputs."""
        self._graph_pool: Any = None
        """The memory that the graphs share."""
        footprint = Footprint.of(model)
        self._token_bytes = footprint.token_bytes(model.dtype) + footprint.logit_bytes(1)
        self._suits_model = self._reproduces_plain_logits(factors)

    def train(
        self, jobs: Sequence[Job], settings: TrainSettings, progress: Progress = silent
    ) -> list[dict[str, Tensor]] | None:
        """Return the trained adapters, or None if these jobs must be trained one at a time."""
        batches = [batch for job in jobs for batch in job.batches]
        if (
            not self._suits_model
            or settings.checkpointing
            or len({len(job.batches) for job in jobs}) != 1
            or any(objective_for(settings.objective, batch) is not sft for batch in batches)
        ):
            return None
        longest = max(len(end_to_end(tuple(batch)).ids) for batch in batches)
        length = _round_up(longest, _LENGTH_STEP)
        if length > _MAX_PACK_LENGTH or not may_pack(self._model, length):
            return None

        def train_in_parts() -> list[dict[str, Tensor]] | None:
            max_jobs = self._tokens_that_fit() // length
            if max_jobs == 0:
                return None
            trained = []
            try:
                for first in range(0, len(jobs), max_jobs):
                    part = jobs[first : first + max_jobs]
                    trained += self._train_stack(part, settings, length, progress)
            except RuntimeError:  # if memory ran out, the next try needs what these hold
                self._free_graphs()
                raise
            return trained

        with _as_current_device(self._model.device):
            adapters = self._budget.retrying(train_in_parts)
        self._budget.measure()  # the graphs keep their memory
        return adapters

    def _free_graphs(self) -> None:
        self._graph_pool = None
        self._graphs.clear()
        self._stacks.clear()

    def _train_stack(
        self, jobs: Sequence[Job], settings: TrainSettings, length: int, progress: Progress
    ) -> list[dict[str, Tensor]]:
        """Train jobs that fit in memory together. Each batch becomes a pack of ``length``."""
        start = torch.stack([self._flatten(job.adapter) for job in jobs]).to(self._model.device)
        stack = self._stack_holding(start)
        gradient = stack.grad
        assert gradient is not None, "a stack is made with one"
        optimiser = adamw([stack], settings)
        loss_scale = LossScale(self._model.dtype)

        def backward(batches_by_job: Sequence[Sequence[Batch]], scale: float) -> list[Tensor]:
            divisors = [_trained_tokens(batches) / scale for batches in batches_by_job]
            gradient.zero_()
            for one_batch_per_job in zip(*batches_by_job, strict=True):
                self._accumulate(stack, _pack_inputs(one_batch_per_job, divisors, length))
            return [gradient]

        batch_count = len(jobs[0].batches)
        for first in range(0, batch_count, settings.accumulation):
            step = [job.batches[first : first + settings.accumulation] for job in jobs]
            loss_scale.backpropagate(partial(backward, step))
            if settings.proximal:
                gradient += settings.proximal * (stack.detach() - start)
            optimiser.step()
            progress(TRAINING, first + len(step[0]), batch_count)

        adapters = map(self._unflatten, stack.detach().cpu())
        return [{key: factor.clone() for key, factor in adapter.items()} for adapter in adapters]

    def _stack_holding(self, values: Tensor) -> Tensor:
        """The stack for this many adapters, filled with ``values``."""
        if len(values) not in self._stacks:
            new_stack = torch.empty_like(values, requires_grad=True)
            new_stack.grad = torch.zeros_like(values)
            self._stacks[len(values)] = new_stack
        stack = self._stacks[len(values)]
        stack.detach().copy_(values)
        return stack

    def _accumulate(self, stack: Tensor, inputs: _Inputs) -> None:
        """Add the gradient of each adapter's loss to ``stack.grad``, by a graph on CUDA."""
        if not devices.has_cuda_libraries(stack.device):
            self._backward(stack, inputs.to(stack.device))
            return
        shape = (*inputs.tokens.shape, len(inputs.weights))
        if shape not in self._graphs:
            self._graphs[shape] = self._record_graph(stack, inputs)
        self._graphs[shape](inputs)

    def _record_graph(self, stack: Tensor, example: _Inputs) -> Callable[[_Inputs], None]:
        """Record ``_backward`` for inputs shaped as ``example``. Returns a function to replay it.

        A model that reads a result back while it runs cannot be recorded, and is run as usual.
        """
        assert stack.grad is not None, "gradients are added in place"
        buffers = example.to(stack.device)
        gradient_before = stack.grad.clone()
        graph: torch.cuda.CUDAGraph | None = None
        if _runs_without_synchronising(partial(self._backward, stack, buffers)):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._graph_pool, torch.cuda.Stream()):
                self._backward(stack, buffers)
            self._graph_pool = graph.pool()
        stack.grad.copy_(gradient_before)

        def replay(inputs: _Inputs) -> None:
            for buffer, values in zip(buffers, inputs, strict=True):
                buffer.copy_(values)
            if graph is None:
                self._backward(stack, buffers)
            else:
                graph.replay()

        return replay

    def _backward(self, stack: Tensor, inputs: _Inputs) -> None:
        assert stack.grad is not None, "gradients are added in place"
        leaf = stack.detach().requires_grad_()
        _, targets = inputs.trained
        losses = cross_entropy(self._logits(leaf, inputs), targets, reduction="none")
        stack.grad += torch.autograd.grad(losses @ inputs.weights, leaf)[0]

    def _logits(self, stack: Tensor, inputs: _Inputs) -> Tensor:
        """The float32 logits of the trained tokens, each under its own adapter."""
        model = self._model
        ids, positions, row_indices = inputs.tokens
        sources, _ = inputs.trained

        def select_trained(_module: object, args: tuple[Tensor, ...]) -> Tensor:
            return args[0].flatten(0, 1).index_select(0, sources)[None]

        with (
            self._using_adapters(self._unflatten(stack.to(model.dtype))),
            model.get_output_embeddings().register_forward_pre_hook(select_trained),
        ):
            mask = attention_mask(row_indices, model.dtype)
            output = model(ids, attention_mask=mask, position_ids=positions, use_cache=False)
        return output.logits[0].float()

    def _using_adapters(self, factors: Mapping[str, Tensor]) -> AbstractContextManager[None]:
        """While this lasts, row ``i`` of the model's input goes through adapter ``i``."""

        def batched_lora(base: torch.nn.Module, a: Tensor, b: Tensor, inputs: Tensor) -> Tensor:
            base_output = base(inputs)
            inputs_by_adapter = inputs.reshape(len(a), -1, inputs.shape[-1])
            base_by_adapter = base_output.reshape(len(a), -1, base_output.shape[-1])
            total = torch.baddbmm(
                base_by_adapter, inputs_by_adapter @ a.mT, b.mT, alpha=self._scale
            )
            return total.view(base_output.shape)

        forwards = {}
        for a_key, b_key in factor_pairs(factors).items():
            module = self._model.get_submodule(module_name(a_key))
            a = factors[a_key].detach() if self._freeze_a else factors[a_key]
            forwards[module] = partial(batched_lora, module.base_layer, a, factors[b_key])
        return replacing_forwards(forwards)

    def _flatten(self, adapter: Tensors) -> Tensor:
        return torch.cat([adapter[key].flatten() for key in self._shapes]).float()

    def _unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of the factors in one row of a stack, or in all of its rows together."""
        parts = zip(self._shapes.items(), flat.split(self._sizes, dim=-1), strict=True)
        return {key: part.unflatten(-1, shape) for (key, shape), part in parts}

    @torch.no_grad()
    def _reproduces_plain_logits(self, factors: Tensors) -> bool:
        """Whether a stack of two copies of the loaded ``factors`` gives the plain logits."""
        pack = padded(TRIAL_ROWS)
        output = self._model(**pack.on(self._model.device), use_cache=False)
        expected = output.logits.flatten(0, 1)[pack.sources].float()

        def stacked_logits() -> Tensor:
            stack = self._flatten(factors).repeat(2, 1)
            inputs = _pack_inputs([TRIAL_ROWS, TRIAL_ROWS], [1, 1], _TRIAL_LENGTH).to(stack.device)
            return self._logits(stack, inputs)[: len(expected)]

        return reproduces(expected, stacked_logits, self._model.dtype)

    def _tokens_that_fit(self) -> int:
        """The most tokens in a pass. It goes by total memory, of which the graphs hold a part."""
        share_bytes = _MEMORY_SHARE * devices.total_bytes(self._model.device)
        return int(min(share_bytes, self._budget.ceiling_bytes) / self._token_bytes)


def _pack_inputs(batches: Sequence[Batch], divisors: Sequence[float], length: int) -> _Inputs:
    """Pack each adapter's batch into ``length`` tokens. Its summed loss is divided by its divisor.

    Padding is a row of its own, which nothing else sees and which nothing is learnt from.
    """
    trained_count = _round_up(_trained_tokens(batches), _TRAINED_STEP)
    tokens = torch.zeros(3, len(batches), length, dtype=torch.long)
    trained = torch.zeros(2, trained_count, dtype=torch.long)
    weights = torch.zeros(trained_count)
    _, _, row_indices = tokens
    sources, targets = trained
    row_indices.fill_(length)  # for the padding: no real row has this index
    targets.fill_(_IGNORED_TARGET)

    first = 0
    for index, (batch, divisor) in enumerate(zip(batches, divisors, strict=True)):
        sequence = end_to_end(tuple(batch))
        tokens[:, index, : len(sequence.ids)] = torch.tensor(
            [sequence.ids, sequence.positions, sequence.row_indices]
        )
        span = slice(first, first + len(sequence.sources))
        sources[span] = torch.tensor(sequence.sources) + index * length
        targets[span] = target_ids(tuple(batch))
        weights[span] = 1 / divisor
        first = span.stop
    return _Inputs(tokens, trained, weights)


def _trained_tokens(batches: Sequence[Batch]) -> int:
    return sum(len(row.trained) for batch in batches for row in batch)


def _as_current_device(device: torch.device) -> AbstractContextManager[Any]:
    """CUDA streams and graphs belong to the current GPU, which is the first unless it is set."""
    return torch.cuda.device(device) if devices.has_cuda_libraries(device) else nullcontext()


def _runs_without_synchronising(work: Callable[[], None]) -> bool:
    """Run ``work`` on a side stream, as a graph needs first. True if it read no result back."""
    side_stream = torch.cuda.Stream()
    debug_mode = torch.cuda.get_sync_debug_mode()
    side_stream.wait_stream(torch.cuda.current_stream())
    with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(side_stream):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(debug_mode)
    torch.cuda.current_stream().wait_stream(side_stream)
    return not any("called a synchronizing" in str(warning.message) for warning in caught)


def _round_up(count: int, step: int) -> int:
    return math.ceil(count / step) * step
