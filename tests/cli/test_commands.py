import re
import subprocess
import sys
from pathlib import Path

import pytest

import fedrobust
from fedrobust.cli import output

ROOT = Path(__file__).parents[2]

IMPORTS = """
import sys
from fedrobust.cli import main
for arguments in (["--help"], ["list"], ["status", sys.argv[1]], ["report", sys.argv[1]],
                  ["verify", "--replay", sys.argv[1]],
                  ["merge", sys.argv[1] + "/adapter", "--out", sys.argv[1] + "/merged"]):
    try:
        main(arguments)
    except SystemExit as ended:
        assert ended.code == 0, arguments
    heavy = {"transformers", "peft", "flwr"} | ({"torch"} if arguments == ["--help"] else set())
    assert not heavy & set(sys.modules), arguments
"""


@pytest.mark.slow
def test_commands_that_need_no_model_import_none_of_its_libraries(quick, tmp_path):
    fedrobust.simulate(quick, tmp_path)
    ran = subprocess.run([sys.executable, "-c", IMPORTS, tmp_path], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


def test_the_demo_prints_both_halves_and_simulate_runs_the_defended_one(cli, quick, tmp_path):
    out = cli("demo", "--out", tmp_path, keys=quick).out
    assert re.search(r"Undefended \(mean\) +Defended", out)
    assert all(Path(path).exists() for path in re.findall(r"(?:Report|Adapter): +(.*)", out))
    ran = cli("simulate", "--out", tmp_path / "alone", "--json", keys=quick)
    assert ran.json == cli("status", tmp_path / "defended", "--json").json
    assert (ran.json["format"], ran.json["final"]["attack_success"]) == (1, None)
    assert "Training" in ran.err


@pytest.mark.slow
def test_the_demo_s_organisations_are_files_that_other_commands_read(cli, tiny, tmp_path):
    out = cli("demo", "--out", tmp_path, keys={"model.name": tiny, "rounds": 1}).out
    assert re.search(r"Base +Alone +Shared +Personal", out)
    own = list((tmp_path / "defended/personal").iterdir())
    assert len(own) == 7
    test = tmp_path / "organisations" / own[0].name / "test.jsonl"
    assert cli("evaluate", own[0], "--data", test, "--json").json["rows"] == 80


def test_progress_says_how_long_is_left(capsys, monkeypatch):
    monkeypatch.setattr(output.time, "monotonic", iter([100, 130]).__next__)
    with output.progress_meter() as progress:
        progress("Training", 10, 100)
        progress("Training", 30, 100)
    assert "Training 30%, about 1:45 left" in capsys.readouterr().err


def test_every_public_name_loads():
    assert all(getattr(fedrobust, name) for name in fedrobust.__all__)


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    import shutil
    import zipfile

    shutil.copytree(
        ROOT / "fedrobust", tmp_path / "fedrobust", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    files = {
        str(p.relative_to(tmp_path)) for p in (tmp_path / "fedrobust").rglob("*") if p.is_file()
    }
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel"], cwd=tmp_path, check=True, capture_output=True
    )
    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        assert files <= set(wheel.namelist())
