"""A scenario's job as Flower's and PEFT's guides would have it written: the simulator's baseline.

It has the same rows, modules, batch size and steps. It is given every easy advantage: one worker
with every core, a model that is loaded once, no dropout and no evaluation.
"""

import os
import random
import time
from functools import cache
from typing import Any

import peft
import torch
import transformers

import fedrobust.flower  # noqa: F401 (switches Flower's telemetry off before it is imported)
from fedrobust.data.samples import Sample
from fedrobust.simulation.ray.cluster import private_ray
from fedrobust.simulation.scenario.setup import Setup

# isort: split
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg


@cache
def load_model(name: str, rank: int, top_layers: int) -> tuple[Any, Any]:
    base = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, use_kernels=False
    )
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=["q_proj", "v_proj", "o_proj", "down_proj"],
        layers_to_transform=list(range(base.config.num_hidden_layers))[-top_layers:],
    )
    return peft.get_peft_model(base, config), transformers.AutoTokenizer.from_pretrained(name)


def collate(tokenizer: Any, rows: list[Sample]) -> dict[str, torch.Tensor]:
    features = []
    for row in rows:
        messages = list(row.messages)
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
        answer_start = len(prompt["input_ids"])
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        features.append({"input_ids": ids, "labels": [-100] * answer_start + ids[answer_start:]})
    return transformers.DataCollatorForSeq2Seq(tokenizer)(features)


def training_seconds(setup: Setup) -> float:
    """Run the job, and return the time from the first round's start to the last one's end."""
    scenario = setup.scenario
    shares = list(setup.datasets.rows.values())
    model_settings = (scenario.model.name, scenario.lora.rank, scenario.lora.top_layers)
    client = ClientApp()
    server = ServerApp()
    times = []
    cores = len(os.sched_getaffinity(0))

    @client.train()
    def train(message: Message, context: Context) -> Message:
        torch.set_num_threads(cores)
        model, tokenizer = load_model(*model_settings)
        peft.set_peft_model_state_dict(model, message.content["arrays"].to_torch_state_dict())
        member_rows = shares[context.node_config["partition-id"]]
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimiser = torch.optim.AdamW(trained, scenario.train.learning_rate)
        for _ in range(scenario.train.steps):
            rows = random.sample(member_rows, min(len(member_rows), scenario.train.batch_size))
            model(**collate(tokenizer, rows)).loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        arrays = ArrayRecord(peft.get_peft_model_state_dict(model))
        metrics = MetricRecord({"num-examples": len(member_rows)})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @server.main()
    def main(grid: Grid, _: Context) -> None:
        model, _tokenizer = load_model(*model_settings)
        arrays = ArrayRecord(peft.get_peft_model_state_dict(model))
        options = {"fraction_evaluate": 0, "min_available_nodes": len(shares)}
        FedAvg(fraction_train=0.01, min_train_nodes=1, **options).start(grid, arrays, 1)  # warm-up
        times.append(time.perf_counter())
        result = FedAvg(**options).start(grid, arrays, scenario.rounds)
        times.append(time.perf_counter())
        assert len(result.train_metrics_clientapp) == scenario.rounds, "a round had no replies"

    with private_ray():
        from flwr.simulation import run_simulation

        backend = {"client_resources": {"num_cpus": cores}, "init_args": {"num_cpus": cores}}
        run_simulation(server, client, len(shares), backend_config=backend)
    return times[1] - times[0]
