import pytest

import fedrobust
from fedrobust.training.learner import Learner

AXES = {"attacks": ["none", "ipm(strength=50)"], "defences": ["mean", "krum"], "seeds": [0, 1]}


def test_it_ranks_by_worst_case_and_resumes(cli, quick, tmp_path, monkeypatch):
    (tmp_path / "m.toml").write_text("".join(f"{key} = {value}\n" for key, value in AXES.items()))
    arguments = ["compare", tmp_path / "m.toml", "--out", tmp_path / "out", "--json"]
    cli(*arguments, keys=quick | {"seeds": [0]})
    summary = cli(*arguments, keys=quick).json
    assert [row["defence"] for row in summary["worst_case"]] == ["krum", "mean"]
    alone = fedrobust.simulate(quick | {"seed": 1}, rule="krum", attack="ipm(strength=50)")
    assert summary["cells"][-1]["runs"][1]["loss"] == alone.summary["final"]["loss"]

    monkeypatch.delattr(Learner, "__init__")  # so that loading a model would fail
    assert cli(*arguments, keys=quick).json == summary
    assert "rounds was 2" in cli(*arguments, keys=quick | {"rounds": 3}).err


@pytest.mark.slow
def test_cells_on_ray_give_the_same_results(quick):
    matrix = quick | AXES | {"seeds": [0], "attacks": AXES["attacks"][1:]}
    assert fedrobust.compare(matrix, ray=True).summary == fedrobust.compare(matrix).summary


def test_a_run_folder_is_not_overwritten(quick, tmp_path):
    fedrobust.simulate(quick, tmp_path)
    with pytest.raises(fedrobust.InputError, match="not a matrix's folder"):
        fedrobust.compare(quick | AXES, tmp_path)
