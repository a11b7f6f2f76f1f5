import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from huggingface_hub.constants import HF_HOME
from hypothesis import settings

import fedrobust.flower  # noqa: F401 (switches Flower's telemetry off before any test imports it)
from fedrobust.cli import main
from fedrobust.cli.process import tune_process
from fedrobust.testing import tiny_model

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
tune_process()

SHARED = Path(__file__).parents[2] / "shared" / "data"


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that the workers end together."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    """Subprocesses must round as this one does, and tiny models gain nothing from more."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Models stay where they are, and fedrobust's own cache starts empty."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _fair_ray(monkeypatch):
    """Ray's workers would otherwise give way to all other tests."""
    monkeypatch.setenv("RAY_worker_niceness", "0")


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the public data sets are not beside this checkout, in ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def quick(tiny):
    """A scenario that runs in a moment, under the defence that is shipped."""
    return {
        "model.name": tiny,
        "rounds": 2,
        "members.count": 5,
        "train.steps": 1,
        "data.train_rows": 80,
        "data.test_rows": 20,
        "evaluation.samples": 0,
    }


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    def run(*arguments, keys=None):
        sets = [f"--set={key}={json.dumps(value)}" for key, value in (keys or {}).items()]
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments), *sets])
        return Ran(ended.value.code, *capsys.readouterr())

    return run
