"""TRL's ``GRPOTrainer`` on the tasks of a one-member run, with that run's budget."""

import time
from pathlib import Path
from typing import Any

from fedrobust.lora.state_dicts import Tensors
from fedrobust.simulation.scenario.agent_tasks import member_samplers
from fedrobust.simulation.scenario.setup import Setup
from fedrobust.training.frozen_linear import has_bf16

STEP_EPISODES = 16
LEARNING_RATE = 7.5e-4


def train_with_trl(setup: Setup, start: Path, folder: Path) -> tuple[Tensors, float]:
    """Train the adapter in ``start`` further. Returns it, and the seconds that training took."""
    import torch
    from datasets import Dataset
    from peft import PeftModel, get_peft_model_state_dict
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    scenario, agent = setup.scenario, setup.scenario.agent
    (sampler,) = member_samplers(scenario, [], setup.sampler).values()
    task_count = scenario.rounds * agent.episodes // agent.group
    numbers = range(agent.experts, agent.experts + task_count)

    def begin(number: int) -> Any:
        episode = sampler.episode(number)
        episode.begin()
        return episode

    def reward(completions: list[Any], number: list[int], **_: Any) -> list[float]:
        rewards = []
        for completion, task in zip(completions, number, strict=True):
            environment = begin(task).environment
            environment.hear(completion[0]["content"])
            rewards.append(environment.reward(environment.rewards()))
        return rewards

    class Trainer(GRPOTrainer):
        """TRL's own output layer is made for GPUs. On a CPU it scores the prompt's tokens too."""

        def _get_per_token_logps_and_entropies(
            self, model: Any, ids: Any, mask: Any, kept: int, *_: Any, **__: Any
        ) -> Any:
            with self.accelerator.autocast():
                states = base.model(ids, mask, use_cache=False).last_hidden_state
            logits = base.lm_head(states[:, -kept - 1 : -1])
            log_probs = logits.float().log_softmax(-1).gather(-1, ids[:, -kept:, None])[..., 0]
            return log_probs, torch.zeros_like(log_probs), None  # entropies are only logged

    dtype = torch.bfloat16 if has_bf16() else torch.float32  # whichever is faster here
    base = AutoModelForCausalLM.from_pretrained(scenario.model.name, dtype=dtype)
    # Given a slice, torch would copy the output layer's weights for each row of the batch.
    base.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    model = PeftModel.from_pretrained(base, start, is_trainable=True)
    settings = GRPOConfig(
        str(folder),
        seed=scenario.seed,
        use_cpu=True,
        bf16=has_bf16(),
        gradient_checkpointing=False,
        num_train_epochs=1,
        num_generations=agent.group,
        per_device_train_batch_size=STEP_EPISODES,
        generation_batch_size=agent.episodes,
        max_completion_length=agent.max_tokens,
        learning_rate=LEARNING_RATE,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    tasks = [{"prompt": begin(number).messages, "number": number} for number in numbers]
    trainer = Trainer(
        model,
        reward,
        settings,
        Dataset.from_list(tasks),
        processing_class=AutoTokenizer.from_pretrained(scenario.model.name, padding_side="left"),
    )
    began = time.process_time()
    trainer.train()
    return get_peft_model_state_dict(model), time.process_time() - began
