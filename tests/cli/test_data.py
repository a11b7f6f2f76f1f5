import json


def test_check_counts_and_marks(cli, tiny, tmp_path):
    (tmp_path / "a.csv").write_text(
        f"text,label\nHi,x\nHi,x\nhi,y\n{'long ' * 99},\x1b[2J\nbroken,\n"
    )
    (tmp_path / "t.csv").write_text("text,label\n HI,z\nnew,z\n")
    arguments = ["data", "check", tmp_path / "a.csv", "--model", tiny, "--max-length", 64]
    refused = cli(*arguments)
    assert refused.code == 2
    assert "a.csv, line 6" in refused.err

    found = cli(*arguments, "--skip-bad", "--test", tmp_path / "t.csv", "--json").json
    assert [found[key] for key in ("samples", "skipped", "duplicates", "repeated_prompts")] == [
        4,
        1,
        1,
        1,
    ]
    assert found["overlap"] == {"test_samples": 2, "in_training": 1}
    assert found["cut"]["samples"] == 1
    assert found["tokens"]["median"] < 64 < found["tokens"]["max"]
    assert r">>>\x1b[2J<|end|><<<" in cli(*arguments, "--skip-bad", "--show", 3).out


def test_convert_writes_all_or_nothing(cli, tmp_path):
    source, out = tmp_path / "a.csv", tmp_path / "out.jsonl"
    source.write_text("q,a\n1,007\n2,\n")
    out.write_text("precious")
    arguments = [
        "data",
        "convert",
        source,
        "--prompt",
        "q",
        "--response",
        "a",
        "--overwrite",
        "--out",
    ]
    assert cli(*arguments, out).code == 2
    assert out.read_text() == "precious"
    assert cli(*arguments, source).code == 2
    assert "Skipped 1" in cli(*arguments, out, "--skip-bad").out
    turns = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "007"}]
    assert json.loads(out.read_text()) == {"messages": turns}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "out.jsonl"]
