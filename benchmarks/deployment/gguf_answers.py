"""Check that llama.cpp gives `evaluate`'s answers from a GGUF export, and that it stops."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.common import llama_cpp
from benchmarks.common.measuring import RUNS, SHARED_DATA, publish, run_python, table
from fedrobust.training.metrics import metric

FOLDER = RUNS / "gguf-answers"
ORGANISATIONS = ("calls-a", "replies-a")
MAX_TOKENS = 256
REQUESTS_AT_ONCE = 80
"""conda-forge's build is slow on a small batch, and hands a large one to MKL."""
TUNING = {"members.count": 1, "attack.name": "none", "defence.distil": False, "seed": 0}

METHOD = """\
SmolLM2-135M-Instruct is tuned by one member, with the default plan, on the {train} training rows
of two of the assistants: API calls, and replies in prose. It is then asked their {test} test
prompts. `llama-server` (commit {commit}) gets each as a chat, {at_once} at a time, with no sampling
options, so the file's own template, tokenizer and end tokens are used. An answer has *stopped* if
it ended by itself within {limit} tokens."""

Row = dict[str, str]


def fedrobust(*arguments: object) -> None:
    run_python("-m", "fedrobust", *arguments)


def pooled_rows(split: str) -> Path:
    path = FOLDER / f"{split}.jsonl"
    sources = [SHARED_DATA / "assistants" / name / path.name for name in ORGANISATIONS]
    path.write_text("".join(source.read_text() for source in sources))
    return path


def evaluate(model: Path, test: Path) -> list[Row]:
    """Each row's prompt, its expected answer and the answer of `fedrobust evaluate`."""
    answers = FOLDER / "answers.jsonl"
    fedrobust("evaluate", model, "--data", test, "--answers", answers, "--overwrite")
    return [json.loads(line) for line in answers.read_text().splitlines()]


def figures(answers: list[str], evaluated: list[Row]) -> list[object]:
    """How many of the answers are `evaluate`'s, and their score."""
    same = sum(answer == row["answer"] for answer, row in zip(answers, evaluated, strict=True))
    expected = [row["expected"] for row in evaluated]
    return [
        f"{same} ({same / len(answers):.1%})",
        fmean(map(metric("token_f1"), answers, expected)),
    ]


def ask_llama_cpp(gguf_file: Path, evaluated: list[Row]) -> list[object]:
    slots = ["--parallel", str(REQUESTS_AT_ONCE), "--ctx-size", str(512 * REQUESTS_AT_ONCE)]
    slots += ["--cache-ram", "0", "--no-warmup"]
    with (
        llama_cpp.serving(gguf_file, *slots) as server,
        ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool,
    ):

        def ask(row: Row) -> dict[str, Any]:
            chat = [{"role": "user", "content": row["prompt"]}]
            request = {"messages": chat, "max_tokens": MAX_TOKENS}
            return server.post("/v1/chat/completions", json=request).json()["choices"][0]

        choices = list(pool.map(ask, evaluated))
    answers = [choice["message"]["content"] for choice in choices]
    stopped = sum(choice["finish_reason"] == "stop" for choice in choices)
    return [*figures(answers, evaluated), stopped]


def main() -> None:
    server = llama_cpp.find_server()
    if server is None:
        raise SystemExit(llama_cpp.HOW_TO_GET)
    exports = FOLDER / "exports"
    shutil.rmtree(exports, ignore_errors=True)
    exports.mkdir(parents=True)
    train = pooled_rows("train")
    test = pooled_rows("test")
    run = FOLDER / "run"
    if not (run / "adapter").exists():
        keys = TUNING | {"data.train": str(train), "data.test": str(test), "evaluation.samples": 0}
        fedrobust(
            "simulate", "--out", run, *(f"--set={k}={json.dumps(v)}" for k, v in keys.items())
        )

    evaluated = evaluate(run, test)
    own_answers = [row["answer"] for row in evaluated]
    rows = [["`evaluate`", *figures(own_answers, evaluated), None]]

    fedrobust("export", run, "--format=gguf", "--out", exports / "gguf")
    gguf_file = exports / "gguf/model.gguf"
    rows.append(["llama.cpp, float16", *ask_llama_cpp(gguf_file, evaluated)])
    shutil.rmtree(exports)

    about = subprocess.run([server, "--version"], capture_output=True, text=True, check=True).stderr
    method = METHOD.format(
        train=len(train.read_text().splitlines()),
        test=len(evaluated),
        commit=about.partition("(")[2].partition(")")[0],
        at_once=REQUESTS_AT_ONCE,
        limit=MAX_TOKENS,
    )
    header = ["Answered by", "The same as `evaluate`", "Token F1", "Stopped"]
    publish("gguf-answers", "llama.cpp's answers from a GGUF export", method, table(header, rows))


if __name__ == "__main__":
    main()
