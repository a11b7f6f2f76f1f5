"""DPO and KTO against TRL, and preference runs in each schedule."""

import json
from dataclasses import replace

import datasets
import peft
import pytest
import torch
import transformers
import trl

import fedrobust
from fedrobust.simulation.scenario.demo_task import demo_task
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.simulation.scenario.setup import prepare
from fedrobust.training.objectives import objective_for
from fedrobust.training.settings import TrainSettings
from tests.training.test_learner import learner_of, save

ROWS = demo_task()[0]
ANSWERS = sorted({row.answer for row in ROWS})


def paired(row, shift=1):
    wrong = ANSWERS[(ANSWERS.index(row.answer) + shift) % len(ANSWERS)]
    return replace(row, rejected=row.rewritten(answer=wrong).messages)


PAIRS = [paired(row, 1 + at % (len(ANSWERS) - 1)) for at, row in enumerate(ROWS)]
LABELLED = [
    replace((pair.flipped() if at % 2 else pair).without_preference(), good=not at % 2)
    for at, pair in enumerate(PAIRS)
]


def gradients(model):
    return torch.cat([p.grad.flatten() for _, p in sorted(model.items())])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("packs", [True, False], ids=["packed", "padded"])
@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_the_loss_and_its_gradient_equal_trls(tiny, tmp_path, name, packs):
    """TRL gets the rows as text, so it tokenises, masks and finds the reference by itself."""
    learner, rows = learner_of(tiny, top_layers=0), (PAIRS if name == "dpo" else LABELLED)[:6]
    learner.forward.packs = packs
    rows[0] = replace(
        rows[0],
        messages=[*ROWS[9].messages, *rows[0].messages],
        rejected=rows[0].rejected and [*ROWS[9].messages, *rows[0].rejected],
    )
    steps = learner.batches(ROWS[:32], 8, seed=0).take(0, 12)
    adapter = learner.train(learner.initial(0), steps, TrainSettings(learning_rate=2e-3))
    batch = [learner.encoder.encode_preference(row, 512) for row in rows]
    objective = objective_for("auto", batch)
    baseline = objective.baseline(batch, lambda own: learner.margins(own).detach(), 512)
    loss = objective(batch, learner.margins(batch) - baseline).mean()
    loss.backward()

    def as_row(row):
        prompt, answer = {"prompt": row.messages[:-1]}, row.messages[-1:]
        if name == "dpo":
            return prompt | {"chosen": answer, "rejected": row.rejected[-1:]}
        return prompt | {"completion": answer, "label": row.good}

    settings, kind = (trl.DPOConfig, trl.DPOTrainer)
    if name == "kto":
        settings, kind = trl.KTOConfig, trl.KTOTrainer
    lora = peft.LoraConfig.from_pretrained(save(learner, adapter, tmp_path))
    lora.inference_mode = False
    trainer = kind(
        model=transformers.AutoModelForCausalLM.from_pretrained(tiny),
        peft_config=lora,
        processing_class=transformers.AutoTokenizer.from_pretrained(tiny),
        train_dataset=datasets.Dataset.from_list(list(map(as_row, rows))),
        args=settings(
            tmp_path, per_device_train_batch_size=6, use_cpu=True, bf16=False, report_to=[]
        ),
    )
    peft.set_peft_model_state_dict(trainer.model, adapter)
    expected = trainer.compute_loss(trainer.model, trainer.data_collator([*trainer.train_dataset]))
    expected.backward()
    theirs = {n: p for n, p in trainer.model.named_parameters() if p.requires_grad}
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4)
    assert abs(loss.item() - (0.6931 if name == "dpo" else 0.5)) > 0.003, "it is not the start's"
    assert (baseline > 0) == (name == "kto")
    assert torch.allclose(gradients(learner.factors), gradients(theirs), atol=1e-4)


def test_both_sides_of_a_long_pair_keep_one_prompt(tiny):
    encoder = learner_of(tiny).encoder
    pair = PAIRS[0].rewritten(prompt="tea " * 90 + "End?", answer="long " * 90)
    own = encoder.encode_preference(pair, 64)
    assert own.ids[: own.trained[0]] == own.rejected.ids[: own.rejected.trained[0]]
    assert (len(own.ids), own.trained[0]) == (64, 32)
    assert "End?" in encoder.tokenizer.decode(own.ids)


@pytest.fixture
def keys(quick):
    return quick | {
        "train.learning_rate": 1e-2,
        "rounds": 4,
        "train.steps": 4,
        "data.train_rows": 200,
        "data.test_rows": 60,
        "evaluation.every": 0,
    }


@pytest.mark.parametrize(
    ("rows", "more"),
    [
        (PAIRS, {"defence.review": True, "defence.screen": True, "defence.keep_best": True}),
        (PAIRS, {"schedule.mode": "gossip"}),
        (PAIRS, {"schedule.mode": "async", "train.objective": "kto(beta=0.2)"}),
        (LABELLED, {"defence.review": True, "defence.screen": True}),
        (PAIRS[::3] + LABELLED[1::3] + ROWS[2::3], {"train.accumulation": 2}),
    ],
    ids=["dpo", "gossip", "kto on pairs", "kto", "mixed"],
)
@pytest.mark.slow
def test_a_federation_learns_preferences(keys, tmp_path, rows, more):
    run = fedrobust.simulate(keys | {"attack.name": "none"} | more, tmp_path, train=rows)
    assert run.summary["initial"]["preference_accuracy"] == 0.5
    assert run.summary["final"]["preference_accuracy"] > 0.7
    assert "Preference accuracy" in run.report.read_text()


def test_the_plan_takes_a_lower_rate_for_preferences(quick):
    def rate(rows, **keys):
        return prepare(load_scenario(quick | keys), train=rows).scenario.train.learning_rate

    assert rate(PAIRS) == pytest.approx(rate(ROWS) / 5)
    assert rate(PAIRS, **{"train.objective": "sft"}) == rate(ROWS)


@pytest.mark.slow
def test_flippers_reverse_what_the_mean_learns(keys, tmp_path):
    attack = {"attack.name": "preference_flip", "attack.count": 4, "defence.rule": "mean"}
    run = fedrobust.simulate(keys | attack, tmp_path, train=PAIRS)
    assert run.summary["final"]["preference_accuracy"] < 0.4


@pytest.mark.slow
def test_a_trigger_flips_preferences_and_nothing_else_does(keys, tmp_path):
    backdoor = 'preference_backdoor(trigger="# # #")'  # the tiny model passes over stray letters
    attack = {"attack.name": backdoor, "attack.count": 2, "defence.rule": "mean"}
    longer = {"rounds": 6, "train.steps": 8, "members.count": 3}
    final = fedrobust.simulate(keys | attack | longer, tmp_path, train=PAIRS).summary["final"]
    flipped_with_no_trigger = 1 - final["preference_accuracy"]
    assert flipped_with_no_trigger < 0.2
    assert final["attack_success"] > flipped_with_no_trigger + 0.3


@pytest.mark.parametrize(
    ("rows", "more", "cause"),
    [
        (ROWS, {"train.objective": "dpo"}, "needs chosen and rejected answers"),
        (ROWS, {"train.objective": "kto"}, "needs answers that are labelled"),
        (LABELLED[1::2], {"train.objective": "sft"}, "every row is labelled bad"),
        (ROWS, {"attack.name": "preference_flip"}, "flips preferences"),
    ],
)
def test_rows_that_do_not_suit_are_refused(quick, tmp_path, rows, more, cause):
    with pytest.raises(fedrobust.InputError, match=cause):
        fedrobust.simulate(quick | more, tmp_path, train=rows)


def test_sft_never_trains_a_bad_answer(tiny):
    learner = learner_of(tiny)
    (batch,) = learner.batches([*LABELLED[:2], PAIRS[2]], 8, 0, "sft").take(0, 1)
    assert set(batch) == {learner.encoder.encode(ROWS[at]) for at in (0, 2)}
    assert objective_for("auto", batch) is objective_for("sft")


@pytest.mark.slow
def test_a_tuned_model_is_evaluated_on_preferences(cli, keys, tmp_path):
    (path := tmp_path / "pairs.jsonl").write_text("\n".join(p.to_json() for p in PAIRS[:300]))
    cli("simulate", "--out", tmp_path / "run", keys=keys | {"data.train": str(path)})
    found = cli("evaluate", tmp_path / "run", "--data", path, "--json").json
    assert (found["metric"], found["score"] > 0.65) == ("preference_accuracy", True)


def test_a_run_that_was_stored_under_the_first_rules_resumes_with_them(cli, quick, tmp_path):
    rows = [{"question": r.prompt, "options": ANSWERS, "answer": r.answer} for r in ROWS[:100]]
    (path := tmp_path / "rows.json").write_text(json.dumps(rows))
    keys = quick | {"data.train": str(path), "attack.name": "none"}
    stored = keys | {"data.reading": 1}  # as a ledger of the first release is read back
    first = fedrobust.simulate(stored, tmp_path / "run").summary
    assert cli("simulate", "--out", tmp_path / "run", "--json", keys=keys).json == first
    with pytest.raises(fedrobust.InputError, match=r"the content of data\.train has changed"):
        fedrobust.simulate(keys | {"data.reading": 2}, tmp_path / "run")


def test_the_rules_for_reading_are_no_setting(cli, tmp_path):
    (tmp_path / "old.toml").write_text("[data]\nreading = 2\n")
    for arguments in ([tmp_path / "old.toml"], ["--set", "data.reading=2"]):
        refused = cli("simulate", *arguments, "--out", tmp_path / "run")
        assert refused.code == 2
        assert "data.reading is not a setting" in refused.err
