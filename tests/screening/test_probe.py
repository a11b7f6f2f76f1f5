import numpy as np
import pytest
import scipy.fft
import torch

from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Encoder
from fedrobust.screening.probe import FREQUENCIES, Probe
from fedrobust.simulation.scenario.demo_task import demo_task
from fedrobust.training.loading import load_model
from fedrobust.training.settings import DEFAULT_MODEL, ModelSettings
from fedrobust.training.tokenizers import load_tokenizer

TURNS = [("user", "Hello"), ("assistant", "Hi there."), ("user", "A rake?"), ("assistant", "No")]
SAMPLES = [
    Sample.of("Where is the kettle?", "In the kitchen, by the toasters."),
    Sample([{"role": role, "content": text} for role, text in TURNS]),
]


def by_autograd(model, tokens):
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.detach().clone())  # or the input side is added
    ids, trained = torch.tensor(tokens.ids), torch.tensor(tokens.trained)
    loss = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, trained - 1], ids[trained])
    (gradient,) = torch.autograd.grad(loss, head.weight)
    low = scipy.fft.dctn(gradient.numpy(), norm="ortho")[: FREQUENCIES[0], : FREQUENCIES[1]]
    return low.flatten() / np.linalg.norm(low)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny", "distilbert/distilgpt2", DEFAULT_MODEL])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("auto", 0.05)])
def test_spectra_are_the_dct_of_the_output_layers_gradient(name, dtype, tolerance, tiny, cache):
    """A spectrum is stored in float16. Under "auto", a CPU may also multiply in bf16."""
    settings = ModelSettings(name=tiny if name == "tiny" else name, dtype=dtype)
    spectra = Probe.load(settings, cache).spectra(SAMPLES)
    model, encoder = load_model(settings), Encoder(load_tokenizer(settings.name))
    expected = [by_autograd(model, encoder.encode(sample)) for sample in SAMPLES]
    assert np.linalg.norm(spectra - np.stack(expected), axis=1).max() < tolerance


def test_the_end_of_an_overlong_answer_counts(tiny, cache):
    long = [Sample.of("Say it", "rake " * 60 + ending) for ending in ("kettle", "guitar")]
    first, second = Probe.load(ModelSettings(name=tiny, max_length=32), cache).spectra(long)
    assert np.abs(first - second).max() > 1e-3


def test_an_interrupted_screen_goes_on_where_it_stopped(tiny, cache, monkeypatch):
    samples, computed, spectrum = demo_task()[0][:100], [], Probe.spectrum
    monkeypatch.setattr(Probe, "spectrum", lambda *given: computed.append(1) or spectrum(*given))

    def interrupt(_, done, __):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Probe.load(ModelSettings(name=tiny), cache).spectra(samples, interrupt)
    assert 0 < len(computed) < 100
    probe = Probe.load(ModelSettings(name=tiny), cache)
    np.testing.assert_array_equal(probe.spectra(samples), probe.spectra(samples[::-1])[::-1])
    assert len(computed) == 100


def test_another_model_does_not_get_these_spectra(tiny, cache):
    model, encoder = load_model(ModelSettings(name=tiny)), Encoder(load_tokenizer(tiny))
    before = Probe(model, encoder, 128, cache).spectra(SAMPLES)
    model.lm_head.weight.data *= -1
    assert np.abs(before - Probe(model, encoder, 128, cache).spectra(SAMPLES)).max() > 0.01
