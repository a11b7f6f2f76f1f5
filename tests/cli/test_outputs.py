"""One rule for every output: it is no input, it replaces nothing, and it can be written."""

import pytest

from fedrobust.data.samples import Sample

ROWS = "".join(f"{Sample.of(f'question {n}', f'answer {n}').to_json()}\n" for n in range(4))


@pytest.fixture
def command(request, tiny, tmp_path):
    """A command on the folder ``org``, up to the name of its output."""
    (tmp_path / "org").mkdir()
    for split in ("train", "test"):
        (tmp_path / f"org/{split}.jsonl").write_text(ROWS)
    return {
        "evaluate": ["evaluate", tiny, "--data", tmp_path / "org", "--answers"],
        "convert": ["data", "convert", tmp_path / "org", "--out"],
        "screen": ["screen", tmp_path / "org", "--model", tiny, "--out"],
        "share": ["screen", tmp_path / "org", "--model", tiny, "--share"],
    }[request.param]


every_command = pytest.mark.parametrize(
    "command", ["evaluate", "convert", "screen", "share"], indirect=True
)


@every_command
def test_an_input_is_never_written_to(cli, command, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "org")
    for out in ("org/test.jsonl", "org/new.jsonl", "link/test.jsonl"):
        ran = cli(*command, tmp_path / out, "--overwrite")
        assert (ran.code, "would overwrite, or be read as part of" in ran.err) == (2, True)
    assert [path.read_text() for path in (tmp_path / "org").iterdir()] == [ROWS] * 2


@every_command
def test_only_its_own_unchanged_output_is_replaced_unasked(cli, command, tmp_path):
    out = tmp_path / "out.jsonl"
    assert [cli(*command, out).code for _ in range(2)] == [0, 0]
    out.write_text("corrected by hand")
    ran = cli(*command, out)
    assert (ran.code, "--overwrite" in ran.err, out.read_text()) == (2, True, "corrected by hand")
    assert cli(*command, out, "--overwrite").code == 0
    assert out.read_text() != "corrected by hand"


@every_command
@pytest.mark.parametrize("out", ["file/out.jsonl", f"{'n' * 300}.jsonl"], ids=["file", "long"])
def test_a_place_that_cannot_be_written_is_found_before_the_work(cli, command, tmp_path, out):
    (tmp_path / "file").touch()
    (tmp_path / "org/train.jsonl").write_text("broken")
    (tmp_path / "org/test.jsonl").write_text("broken")
    ran = cli(*command, tmp_path / out)
    assert (ran.code, "Cannot write" in ran.err) == (2, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "org"]


@pytest.mark.parametrize("command", ["screen"], indirect=True)
@pytest.mark.parametrize("beside", ["kept.html", "kept.quarantine.jsonl"])
def test_screen_replaces_no_file_that_nobody_named(cli, command, tmp_path, beside):
    (tmp_path / beside).write_text("mine")
    ran = cli(*command, tmp_path / "kept.jsonl")
    assert (ran.code, beside in ran.err, (tmp_path / beside).read_text()) == (2, True, "mine")


@pytest.mark.parametrize("command", ["evaluate"], indirect=True)
def test_not_even_overwrite_replaces_a_file_of_the_model(cli, command, tiny):
    assert "would overwrite" in cli(*command, f"{tiny}/config.json", "--overwrite").err


@pytest.mark.parametrize("command", ["convert"], indirect=True)
def test_a_run_folder_may_not_lie_in_its_data(cli, command, quick, tmp_path):
    ran = cli(
        "simulate", "--out", tmp_path / "org/run", keys=quick | {"data.train": str(command[2])}
    )
    assert (ran.code, (tmp_path / "org/run").exists()) == (2, False)
