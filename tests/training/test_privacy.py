"""DP-SGD against a loop over records in plain PEFT, and its budget against Opacus."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers

import fedrobust
from fedrobust import InputError
from fedrobust.ledger.history import History
from fedrobust.training.evaluation import Evaluator
from fedrobust.training.local import LocalTraining
from fedrobust.training.objectives import objective_for
from fedrobust.training.privacy import dp_sgd
from fedrobust.training.privacy.budget import Budget, opacus_accountants
from fedrobust.training.privacy.dp_sgd import PrivateTraining, noisy_sum
from fedrobust.training.privacy.gradients import RecordGradients
from fedrobust.training.privacy.preconditioner import Preconditioner
from fedrobust.training.settings import RecordPrivacy, TrainSettings
from tests.training.test_learner import (
    ARCHITECTURES,
    ROWS,
    learner_of,
    plain_loss,
    random_learner,
    save,
    train,
)
from tests.training.test_preferences import LABELLED, PAIRS

LONG = ROWS[0].rewritten(answer=" ".join(row.prompt for row in ROWS))


def flat(gradients):
    return torch.cat([own.flatten(1) for own in gradients.values()], dim=1)


def alike(learner, records, expected, **options):
    """Whether each of ``expected`` is some record's gradient. They come back in any order."""
    gradients = RecordGradients(learner, list(learner.factors), "auto", **options)
    gradients.require_independent_records()
    found = torch.cat([flat(part) for part in gradients(records)])
    nearest = torch.cdist(expected.double(), found.double()).argmin(dim=1)
    assert sorted(nearest.tolist()) == list(range(len(records)))
    torch.testing.assert_close(found[nearest], expected, atol=1e-5, rtol=1e-3)


def records_of(learner, rows):
    return [learner.sequences(row, "auto") for row in rows]


def loss_after(opening, model, rows):
    """The mean loss, with the keys and values of ``opening`` held as constants."""
    total = 0
    for row in rows:
        count = len(opening) * (row.ids[: len(opening)] == opening)
        ids, trained = torch.tensor([row.ids]), torch.tensor(row.trained)
        with torch.no_grad():
            cache = model(ids[:, :count], use_cache=True).cache if count else None
        logits = model(ids[:, count:], cache=cache).logits[0, trained - count - 1]
        total = total + torch.nn.functional.cross_entropy(logits, ids[0, trained], reduction="sum")
    return total / sum(len(row.trained) for row in rows)


def looped(factors, losses):
    each = (torch.autograd.grad(loss, factors) for loss in losses)
    return torch.stack([torch.cat([part.flatten() for part in own]) for own in each])


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_records_gradient_is_that_of_a_loop_in_plain_peft(kind, tiny, tmp_path):
    learner = random_learner(kind, tiny, tmp_path, max_length=64)
    learner.load_adapter(adapter := train(learner))
    records = records_of(learner, [*ROWS[:7], LONG])
    assert len(records[-1]) > 1, "a row that is cut into windows is one record"
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    folder = save(learner, adapter, tmp_path / "adapter")
    plain = peft.PeftModel.from_pretrained(base, folder, is_trainable=True).eval()
    named = {key.replace(".default", ""): own for key, own in plain.named_parameters()}
    factors = [named[key] for key in learner.factors]
    expected = looped(factors, (plain_loss(plain, record) for record in records))
    alike(learner, records, expected, through_prefix=True)
    opening = RecordGradients(learner, [], "auto").prefix
    assert opening or kind != "llama"
    losses = (loss_after(opening, plain, record) for record in records)
    alike(learner, records, looped(factors, losses))  # now from the lower layers' cache


@pytest.mark.parametrize("rows", [PAIRS, LABELLED], ids=["dpo", "kto"])
def test_a_preferences_gradient_is_that_of_a_loop(tiny, rows):
    learner = learner_of(tiny)
    learner.load_adapter(train(learner))
    records = records_of(learner, rows[:6])
    losses = (objective_for("auto", own)(own, learner.margins(own)).mean() for own in records)
    expected = looped(list(learner.factors.values()), losses)
    alike(learner, records, expected, through_prefix=True)


def test_text_that_records_happen_to_share_changes_no_gradient(tiny):
    learner = learner_of(tiny, top_layers=2)
    learner.load_adapter(train(learner))
    rows = [row.rewritten(prompt=f"{ROWS[0].prompt} {row.prompt}") for row in ROWS[:4]]
    gradients = RecordGradients(learner, list(learner.factors), "auto")
    records = records_of(learner, rows)
    alike(learner, records, torch.cat([flat(next(gradients([each]))) for each in records]))


def test_a_record_is_clipped_over_all_its_factors_and_noise_has_the_stated_size():
    like = {"a": torch.zeros(1), "b": torch.zeros(1)}
    given = {"a": torch.tensor([[30.0], [0.3]]), "b": torch.tensor([[40.0], [0.4]])}
    total = noisy_sum([given], like, clip=2, noise=1e-9)
    assert [total[key].item() for key in like] == pytest.approx([1.2 + 0.3, 1.6 + 0.4])
    given["a"][1] = torch.inf
    assert noisy_sum([given], like, clip=2, noise=1e-9)["a"].item() == pytest.approx(1.2)
    drawn = []
    for _ in range(2):
        torch.manual_seed(0)
        drawn.append(noisy_sum([], {"a": torch.zeros(200_000)}, clip=2, noise=3)["a"])
    assert drawn[0].std().item() == pytest.approx(6, rel=0.02)
    assert abs(torch.corrcoef(torch.stack(drawn))[0, 1]) < 0.02


def test_the_spent_epsilon_is_opacuss_and_the_plan_uses_the_budget_up(tmp_path):
    for _ in range(4):
        spending = (budget := Budget(3, 1e-5, tmp_path / "account")).spend("run", 0.1, 10, 40)
    opacus = opacus_accountants().RDPAccountant()
    for _ in range(40):
        opacus.step(noise_multiplier=spending.noise, sample_rate=0.1)
    assert budget.used == pytest.approx(opacus.get_epsilon(1e-5))
    assert 2.99 < budget.used <= 3
    stored = budget.path.read_bytes()
    assert budget.spend("run", 0.001, 1, 10_000) is None
    assert budget.path.read_bytes() == stored


def test_a_later_run_gets_only_what_is_left(tmp_path):
    budget = Budget(3, 1e-5, tmp_path / "account")
    first, second = budget.spend("first", 0.1, 20, 40), budget.spend("second", 0.1, 40, 40)
    assert second.noise > first.noise
    assert 2.99 < budget.used <= 3


@pytest.fixture
def private(tiny, tmp_path):
    training = LocalTraining(learner_of(tiny), ROWS, TrainSettings(), 2, seed=0, frozen={})
    return PrivateTraining(training, RecordPrivacy(epsilon=4, batch_size=4), tmp_path / "a", "run")


def test_steps_that_crash_are_spent_and_a_spent_budget_changes_nothing(private, monkeypatch):
    start = private.training.learner.initial(0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(dp_sgd, "noisy_sum", lambda *_: 1 / 0)
        private(start, 1)
    trained = replace(private)(start, 1)
    assert not any(torch.equal(trained[key], start[key]) for key in start)
    torch.testing.assert_close(replace(private)(trained, 2), trained, atol=0, rtol=0)
    assert [each.steps for each in private.budget.spent] == [2 * private.steps]


def test_each_record_is_in_a_step_by_its_own_chance(private, monkeypatch):
    batches, start = [], private.training.learner.initial(0)
    Preconditioner.for_base_model(private.training.learner)
    monkeypatch.setattr(PrivateTraining, "steps", 300)
    monkeypatch.setattr(Preconditioner, "for_loaded_adapter", lambda own, _: own)
    monkeypatch.setattr(RecordGradients, "__call__", lambda _, own: batches.append(own) or [])
    private(start, 1)
    sizes = torch.tensor([float(len(batch)) for batch in batches])
    assert sizes.mean().item() == pytest.approx(4, abs=0.6)
    assert sizes.var().item() == pytest.approx(16 * 0.25 * 0.75, rel=0.5)


def test_one_record_moves_what_is_noised_by_no_more_than_the_clip(private, monkeypatch):
    sums, learner = [], private.training.learner
    start = train(learner)

    def noiseless(gradients, like, clip, _):
        total = noisy_sum(gradients, like, clip, 0)
        sums.append(torch.cat([own.flatten() for own in total.values()]) / clip)
        return total

    monkeypatch.setattr(dp_sgd, "noisy_sum", noiseless)
    monkeypatch.setattr(PrivateTraining, "steps", 1)
    for rows in (ROWS, [*ROWS, LONG]):
        everyone = RecordPrivacy(epsilon=4, batch_size=100)
        own = replace(private.training, samples=rows, learner=learner_of(learner.settings[0].name))
        replace(private, training=own, settings=everyone)(start, 1)
    assert 0.1 < (sums[1] - sums[0]).norm() < 1.001


@pytest.mark.parametrize("freeze_a", [False, True])
def test_private_steps_learn_where_the_budget_is_large(tiny, tmp_path, freeze_a):
    learner = learner_of(tiny, freeze_a=freeze_a)
    start, frozen = learner.initial(0), learner.frozen(0)
    training = LocalTraining(learner, ROWS, TrainSettings(), 4, seed=0, frozen=frozen)
    settings = RecordPrivacy(epsilon=1000, batch_size=len(ROWS))
    private = PrivateTraining(training, settings, tmp_path / "account", "run")
    adapter = {key: own for key, own in start.items() if key not in frozen}
    for stage in range(1, 5):
        adapter = private(adapter, stage)
    before, after = (Evaluator(learner, ROWS).score(frozen | a).loss for a in (start, adapter))
    assert after < 0.97 * before


@pytest.mark.parametrize("mode", ["sync", "async", "gossip"])
def test_a_private_run_reports_what_it_spent(quick, tmp_path, mode, monkeypatch):
    monkeypatch.setattr(dp_sgd, "_MIN_RUN_STEPS", 2)
    keys = {"privacy.epsilon": 8, "schedule.mode": mode, "attack.name": "none"}
    run = fedrobust.simulate(quick | keys, out=tmp_path)
    summary = json.loads((run.folder / "summary.json").read_text())
    spent = [own["privacy"]["epsilon"] for own in summary["organisations"].values()]
    assert 7.9 < summary["final"]["epsilon"] == max(spent) <= 8
    assert "trained privately" in (run.folder / "report.html").read_text()
    card = (run.folder / "adapter/README.md").read_text()
    assert ("steps of DP-SGD" in card, "AdamW" in card) == (True, False)


def test_a_private_run_s_ledger_holds_no_prompt_and_no_noise_free_adapter(
    cli, quick, tmp_path, monkeypatch
):
    monkeypatch.setattr(dp_sgd, "_MIN_RUN_STEPS", 2)
    keys = {"privacy.epsilon": 8, "attack.name": "none", "members.count": 2}
    keys |= {"evaluation.samples": 4, "defence.keep_best": True, "defence.distil": False}
    fedrobust.simulate(quick | keys, out=tmp_path)
    finish = History.read(tmp_path).finish
    assert (finish.answers, finish.objects()) == ([], [])
    assert "with no noise" in (tmp_path / "personal/member-1/README.md").read_text()
    assert cli("ask", tmp_path / "personal/member-1", "hi", "--max-tokens", 1).code == 0
    assert cli("verify", tmp_path).code == 0
    shutil.rmtree(tmp_path / "personal")
    assert cli("verify", tmp_path).code == 0


def test_a_summary_says_when_a_budget_ran_out(quick, monkeypatch):
    spend = Budget.spend
    monkeypatch.setattr(Budget, "spend", lambda *given: spend(*given[:-1], planned=1))
    monkeypatch.setattr(dp_sgd, "_MIN_RUN_STEPS", 2)
    warnings = fedrobust.simulate(quick | {"privacy.epsilon": 8}).summary["warnings"]
    assert any("budget ran out, so its last 1 update(s)" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"privacy.epsilon": 8, "defence.screen": True}, "does not hold with defence.screen"),
        ({"privacy.epsilon": 8, "privacy.members": ["member-9"]}, "nobody is called"),
        ({"privacy.batch_size": 8}, "do nothing without privacy.epsilon"),
    ],
)
def test_what_a_budget_cannot_cover_is_refused(quick, keys, message):
    with pytest.raises(InputError, match=message):
        fedrobust.simulate(quick | keys)
