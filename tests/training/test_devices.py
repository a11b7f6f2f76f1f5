"""What depends on the device, with the CPU in its place."""

import json
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import accelerate
import psutil
import pytest
import safetensors.torch
import torch
import transformers

from benchmarks.common import random_models
from benchmarks.gpu import gpu_check, gpu_paths
from fedrobust import FedrobustError, InputError
from fedrobust.simulation.ray.cluster import private_ray
from fedrobust.training import devices
from fedrobust.training.batches import padded
from fedrobust.training.learner import Learner
from fedrobust.training.loading import decoder_layers, load_model, load_skeleton
from fedrobust.training.loss_scaling import LossScale
from fedrobust.training.memory import Footprint
from fedrobust.training.placement import Placement
from fedrobust.training.replicas import ProcessGroup
from fedrobust.training.settings import LoraSettings, ModelSettings, TrainSettings, Weights
from tests.training.test_learner import ROWS, learner_of, train
from tests.training.test_preferences import LABELLED, PAIRS

CPU = torch.device("cpu")
EXPERTS = random_models.TINY | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return gpu_paths.Bench(tmp_path_factory.mktemp("bench"), CPU)


@pytest.fixture
def cards(monkeypatch):
    """Pretend that there are cards with these gigabytes and compute capabilities."""

    def have(*own):
        def properties(device):
            return SimpleNamespace(total_memory=own[device.index][0] * 10**9)

        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(own))
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda d: (own[d.index][1], 0))
        monkeypatch.setattr(devices, "free_bytes", devices.total_bytes)

    return have


def skeleton(shape, folder):
    transformers.AutoConfig.for_model(**shape).save_pretrained(folder)
    return load_skeleton(str(folder), None)


@pytest.mark.parametrize("name", [name for name in gpu_paths.CHECKS if "data-par" not in name])
def test_each_path_gives_the_plain_result(bench, name):
    with torch.compiler.set_stance(force_backend="aot_eager"):  # building kernels takes a minute
        assert gpu_paths.CHECKS[name].error(bench) <= gpu_paths.CHECKS[name].allowed


def test_training_works_under_the_hooks_that_move_tensors_between_cards(bench, monkeypatch):
    def hooked(settings):
        model = load_model(settings)
        places = Placement([CPU, CPU], [], torch.float32).device_map(model, "model.layers")
        return accelerate.dispatch_model(model, places, "cpu", force_hooks=True)

    monkeypatch.setattr("fedrobust.training.learner.load_model", hooked)
    assert gpu_paths.training(bench, checkpointing=True) < gpu_paths.EXACT
    assert gpu_paths.evaluation(bench) < gpu_paths.EXACT


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_gpu_checks_benchmarks_run(tmp_path):
    assert gpu_check.run(CPU, page := tmp_path / "page.md", paths=False)
    assert "| Plain PEFT, bfloat16 |" in page.read_text()


@pytest.mark.slow
def test_two_processes_take_the_steps_of_one_and_a_lost_one_is_named(tiny):
    one, two = learner_of(tiny), learner_of(tiny, device="cpu,cpu", parallel="data")
    before, start = set(psutil.Process().children()), one.initial(0)
    settings = TrainSettings(learning_rate=1e-3, accumulation=2, proximal=0.01)
    cases = [one.batches(rows[:14], 7, 0).take(0, 4) for rows in (ROWS, PAIRS, LABELLED)]
    cases.append([[replace(r, advantage=at - 3) for at, r in enumerate(b)] for b in cases[0]])
    cases.append([batch[:1] for batch in cases[0]])  # which leaves the replica nothing
    for at, batches in enumerate(cases):
        held = {key: own.abs() > 0.05 for key, own in start.items()} if at % 2 else None
        trained = [learner.train(start, batches, settings, held) for learner in (one, two)]
        torch.testing.assert_close(*trained, atol=5e-5, rtol=0)
    (replica,) = set(psutil.Process().children()) - before
    assert {each.laddr.ip for each in replica.net_connections()} <= {"127.0.0.1", "::1"}
    os.kill(replica.pid, signal.SIGKILL)
    with pytest.raises(FedrobustError, match="trains on cpu has stopped"):
        two.train(start, cases[0], settings)


def test_a_sum_that_never_ends_is_given_up_when_a_process_has_died(tmp_path):
    """That is how NCCL behaves."""
    polls = iter([False, False, True])
    group = ProcessGroup(str(tmp_path / "store"), 0, 1, CPU, is_broken=lambda: next(polls))
    group._uses_nccl = True
    group._group = mock.Mock()
    group._group.allreduce = lambda _: SimpleNamespace(is_completed=lambda: False)
    with pytest.raises(RuntimeError, match="has ended"):
        group.sum_gradients([torch.ones(2)])
    group._group.abort.assert_called_once()


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:0,cpu", "cuda:0,cuda:0", "cuda:1", "mps"])
def test_a_wrong_or_missing_device_is_named(cli, quick, tmp_path, name):
    ran = cli("simulate", "--out", tmp_path, keys=quick | {"model.device": name})
    assert (ran.code, "model.device" in ran.err, name in ran.err) == (2, True, True)


def test_cards_decide_the_dtype_and_how_a_model_is_shared(cards, tmp_path):
    model = skeleton(random_models.LLAMA_7B, tmp_path)
    both = Weights(device="cuda:0, cuda:1")
    cards((80, 9), (80, 9))
    place = Placement.of(both, Footprint.of(model))
    assert (place.dtype, place.replicas) == (torch.bfloat16, [torch.device("cuda:1")])
    cards((8, 7), (24, 8))
    place = Placement.of(both, Footprint.of(model))
    assert (place.dtype, place.replicas) == (torch.float16, [])
    places = place.device_map(model, decoder_layers(model).name)
    assert [places[f"model.layers.{n}"] for n in range(32)] == ["cuda:0"] * 8 + ["cuda:1"] * 24
    assert all(name.startswith(tuple(places)) for name, _ in model.named_parameters())
    assert places["lm_head"] == places["model.embed_tokens"] == "cuda:0"
    assert Placement.of(both.model_copy(update={"four_bit": True}), Footprint.of(model)).replicas


def test_ray_shares_out_only_the_named_cards(cards, monkeypatch):
    cards((80, 9), (80, 9))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    for setting, visible in [("auto", "4,7"), ("cuda:1", "7"), ("cuda", "4"), ("cpu", "")]:
        with private_ray(setting):
            assert os.environ["CUDA_VISIBLE_DEVICES"] == visible
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,7"


def test_a_merge_uses_a_card_only_if_it_has_room(cards):
    cards((80, 9), (1, 9))
    assert devices.merge_device("auto") == torch.device("cuda:0")
    assert devices.merge_device("cuda:1") is None


def test_a_step_that_overflows_is_taken_again_at_a_lower_scale():
    true, scales, gradient = torch.tensor([30.0, 1e-9]), [], torch.zeros(2)

    def backward(scale):
        scales.append(scale)
        return [gradient.copy_((true * scale).half())]

    LossScale(torch.float16).backpropagate(backward)
    assert len(scales) == 3
    torch.testing.assert_close(gradient, true, rtol=0.05, atol=0)
    assert true.half()[1] == 0


def test_a_model_that_overflows_float16_is_refused(tiny, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(shutil.copytree(tiny, tmp_path / "m"))
    model.model.layers[0].post_attention_layernorm.weight.data *= 3000
    model.save_pretrained(tmp_path / "m")
    with pytest.raises(InputError, match=r"overflows in float16\. Set model\.dtype"):
        learner_of(tmp_path / "m", dtype="float16")


def test_a_failed_compilation_is_said_and_training_goes_on(tiny, monkeypatch, caplog):
    def fail(*_, **__):
        raise RuntimeError("Python.h: no such file")

    monkeypatch.setattr(torch, "compile", fail)
    torch.testing.assert_close(train(learner_of(tiny, compile=True)), train(learner_of(tiny)))
    assert caplog.messages == ["Training goes on without torch.compile: Python.h: no such file"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_estimate_of_a_tokens_memory_is_what_autograd_keeps(tmp_path, dtype):
    name = random_models.saved(random_models.llama(128, 344, 8, (4, 4), 512), tmp_path)
    learner = Learner(ModelSettings(name=name, dtype=dtype), gpu_paths.LORA)

    def kept(length):
        (row,), sizes = random_models.batches(1, 1, (length, length))[0], {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            learner.model.get_decoder()(**padded((row,)).inputs)
        return sum(sizes.values())

    estimate = Footprint.of(learner.model).token_bytes(getattr(torch, dtype))
    assert 0.7 * estimate < (kept(96) - kept(32)) / 64 <= estimate


def test_a_pass_takes_the_tokens_that_free_memory_allows(tiny, monkeypatch):
    learner, widths = learner_of(tiny, cache_mb=0), []
    whole, size = train(learner, 16, 2, learning_rate=1e-3), Footprint.of(learner.model)
    learner.budget.ceiling_bytes = 2 * 60 * size.token_bytes(torch.float32)  # half is for logits
    embeddings = learner.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, given: widths.append(given[0].numel()))
    torch.testing.assert_close(train(learner, 16, 2, learning_rate=1e-3), whole, atol=5e-5, rtol=0)
    assert 30 < max(widths) <= 60


def test_four_bits_say_that_they_leave_fused_experts(tmp_path, caplog):
    name = random_models.saved(EXPERTS | {"model_type": "mixtral"}, tmp_path)
    learner_of(name, four_bit=True)
    assert "does not cover this model's fused experts" in caplog.text


def test_an_mxfp4_model_is_widened_and_trains(tmp_path, caplog):
    name = random_models.saved(EXPERTS | {"model_type": "gpt_oss"}, tmp_path)
    tensors = safetensors.torch.load_file(path := Path(name, "model.safetensors"))
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(key).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": torch.full_like(blocks[..., 0], 120)}
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    config = json.loads((path := Path(name, "config.json")).read_text())
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    learner = Learner(ModelSettings(name=name), LoraSettings(top_layers=0))
    assert "widened" in caplog.text
    assert learner.forward.layers[0].mlp.experts.down_proj.abs().max() == 6 / 128
    assert all(own.any() and own.isfinite().all() for own in train(learner).values())
    with pytest.raises(InputError, match=r"MXFP4.* Leave model\.four_bit out"):
        learner_of(name, four_bit=True)


def test_the_doctor_sizes_a_model_from_its_config_alone(cli, tmp_path, monkeypatch):
    skeleton(random_models.LLAMA_7B, tmp_path)
    monkeypatch.setattr(devices, "free_bytes", lambda _: 7e9)
    found = cli("doctor", tmp_path, "--json").json
    assert (found["devices"][-1]["device"], found["model"]["parameters"]) == ("cpu", 6_738_415_616)
    assert [way["fits"] for way in found["model"]["ways"]] == [False, False, False, True]
    assert "fits with model.four_bit and train.checkpointing" in cli("doctor", tmp_path).out
    assert cli("doctor", tmp_path, "--max-length", 2048, "--rank", 256).code == 3

    # Llama 2 has keys for every head, so a long answer needs more than a long training row.
    longer = cli("doctor", tmp_path, "--max-length", 768, "--json")
    fits = {
        name: stage["fits"] for name, stage in longer.json["model"]["ways"][-1]["stages"].items()
    }
    assert (fits, longer.code) == ({"training": True, "scoring": True, "generation": False}, 3)
