import gzip
import json
import re
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from types import SimpleNamespace

import pytest

import fedrobust
from fedrobust.agents import endpoint
from fedrobust.agents.trajectories import read_trajectories


def solve(messages):
    """A reader of the easiest research tasks, which first makes a mistake."""
    relation, subject = re.match(r"Who is the (\w+) of (.*?)\?", messages[0]["content"]).groups()
    results = [message["content"] for message in messages if message["role"] == "tool"]
    assert all(
        isinstance(call["function"]["arguments"], str)
        for message in messages
        for call in message.get("tool_calls", ())
    )
    if len(results) < 2:
        return "search", json.dumps({"query": subject}) if results else "{broken"
    source = results[1].partition(":")[0]
    if len(results) == 2:
        return "read", json.dumps({"id": source})
    value = results[2].partition(f"{relation} of {subject} is ")[2].partition(".")[0]
    return "answer", json.dumps({"text": value, "sources": [source]})


@pytest.fixture
def server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            served.seen.append((self.path, self.headers["Authorization"], len(request["tools"])))
            name, arguments = ("", "") if served.body else solve(request["messages"])
            call = {"id": "x", "function": {"name": name, "arguments": arguments}}
            body = {"choices": [{"message": {"content": None, "tool_calls": [call]}}]}
            body["choices"][0]["finish_reason"] = served.ends.pop(0) if served.ends else "stop"
            self.send_response(served.statuses.pop(0) if served.statuses else 200)
            if served.retry_after:
                self.send_header("Retry-After", served.retry_after)
            if served.body.startswith(b"\x1f\x8b"):
                self.send_header("Content-Encoding", "gzip")
            self.end_headers()
            self.wfile.write(served.body or json.dumps(body).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setattr(endpoint, "_RETRY_PAUSES", (0, 0))
    monkeypatch.setenv("FEDROBUST_API_KEY", "k3y")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.seen, served.statuses, served.body = [], [], b""
        served.ends, served.retry_after = [], None
        threading.Thread(target=served.serve_forever, args=[0.02]).start()
        yield served
        served.shutdown()


@pytest.fixture
def roll(cli, server, tmp_path):
    policy = ["--policy", f"http://127.0.0.1:{server.server_port}/v1/", "--model", "m"]
    return lambda: cli(
        "env", "rollout", "research", *policy, "--episodes", 1, "--out", tmp_path / "t.jsonl"
    )


def test_an_endpoint_acts_recovers_and_resumes_after_an_outage(server, roll, tmp_path):
    server.statuses = [429, 200, 200, 503, 503, 503]
    assert "status 503" in roll().err
    assert "Resumed 1 episode" in roll().out
    (done,) = read_trajectories(tmp_path / "t.jsonl")
    assert (done.success, done.messages[2]["content"][:6]) == (True, "Error:")
    assert server.seen == [("/v1/chat/completions", "Bearer k3y", 6)] * 8
    assert "k3y" not in (tmp_path / "t.jsonl").read_text()


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [(401, b"no", "FEDROBUST_API_KEY"), (200, b"<html>", "/v1"), (200, b'{"choices": []}', "/v1")],
)
def test_a_wrong_endpoint_is_explained(server, roll, status, body, message):
    server.statuses, server.body = [status], body
    ran = roll()
    assert (ran.code, message in ran.err) == (2, True)


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(endpoint, "time", SimpleNamespace(sleep=taken.append, monotonic=lambda: 0))
    return taken


@pytest.mark.parametrize("as_date", [False, True])
def test_a_pause_that_is_asked_for_is_taken_and_is_no_try(server, roll, pauses, as_date):
    server.statuses = [429] * 5
    server.retry_after = formatdate(time.time() + 100, usegmt=True) if as_date else "100"
    assert roll().code == 0
    assert pauses == pytest.approx([100] * 5, abs=30)


@pytest.mark.parametrize(
    ("asked", "taken", "message"),
    [("3600", [], "pause of 3,600 s"), ("250", [250] * 2, "pause of"), ("soon", [0] * 2, "429")],
)
def test_pauses_are_bounded(server, roll, pauses, asked, taken, message):
    server.statuses, server.retry_after = [429] * 9, asked
    assert message in roll().err
    assert pauses == taken


def test_a_turn_that_was_cut_short_is_not_carried_out(cli, server, roll, tmp_path):
    server.ends = ["length"]
    assert "1 turn(s) were cut short" in roll().out
    (done,) = read_trajectories(tmp_path / "t.jsonl")
    assert (done.success, "length limit" in done.messages[2]["content"]) == (True, True)
    assert cli("env", "verify", "research", tmp_path / "t.jsonl").code == 0


def answer_with(text):
    return json.dumps({"choices": [{"message": {"content": text}}]}).encode()


@pytest.mark.parametrize(("length", "cut"), [(32_000, False), (33_000, True)])
def test_a_turn_far_beyond_its_limit_counts_as_cut(server, roll, length, cut):
    server.body = answer_with("a" * length)
    assert ("were cut short" in roll().out) == cut


def test_a_compressed_answer_is_not_unpacked(server, roll):
    server.body = gzip.compress(answer_with("Done."))
    assert "did not answer as a chat endpoint does" in roll().err


def test_an_answer_that_drags_on_is_given_up(server, roll, monkeypatch):
    clock = SimpleNamespace(sleep=time.sleep, monotonic=count(step=601).__next__)
    monkeypatch.setattr(endpoint, "time", clock)
    assert "took over 600 s" in roll().err


def beside_experts(server):
    """A team whose planner is the endpoint."""
    return {
        "a": {"policy": f"http://127.0.0.1:{server.server_port}", "model": "m"},
        "b": {},
        "c": {},
    }


def test_a_team_sends_nothing_to_a_member_during_its_pause(server):
    server.statuses, server.retry_after = [429] * 9, "3600"
    done = fedrobust.rollout("research", team=beside_experts(server), episodes=5, concurrency=1)
    assert (done.successes, len(server.seen)) == (5, 1)


def test_a_plan_that_was_cut_short_is_counted_and_not_passed_on(server):
    server.ends = ["length"]
    done = fedrobust.rollout("research", team=beside_experts(server), episodes=1)
    (trajectory,) = read_trajectories(done.out)
    planned, executed, *_ = trajectory.team
    assert (done.cut, planned.outcome, executed.message) == (1, "unused", "")
