"""Every file and socket that the sandboxed code reaches for is set up by the test."""

import os
import socket
from pathlib import Path

import pytest

from fedrobust import InputError, environment
from fedrobust.agents.environments.sandbox import Limits, Sandbox


@pytest.fixture(scope="module")
def sandbox():
    return Sandbox(Limits(memory_mb=256, processes=8, output=10_000, disk_mb=8))


def attempt(sandbox, code):
    return sandbox.run({"main.py": code}, "main.py")


def test_it_runs_code_beside_its_files(sandbox):
    files = {"a/b.txt": "héllo", "raw": b"\xff".decode(errors="surrogateescape")}
    ran = sandbox.run(files, "-c", "print(open('a/b.txt').read(), open('raw', 'rb').read())")
    assert (ran.output, ran.code) == ("héllo b'\\xff'\n", 0)


def test_no_file_or_variable_is_read_and_nothing_is_written(sandbox, tmp_path, monkeypatch):
    secret = tmp_path / "node.key"
    secret.write_text("secret")
    monkeypatch.setenv("A_TOKEN", "secret")
    for path in (secret, Path(__file__), f"/proc/1/root{secret}", f"/proc/{os.getpid()}/environ"):
        assert attempt(sandbox, f"print(open({str(path)!r}).read())").code == 1
    assert "secret" not in attempt(sandbox, "import os; print(os.environ)").output
    write = f"import os; os.makedirs({str(tmp_path)!r}); open({str(secret)!r}, 'w').write('x')"
    attempt(sandbox, write)
    assert (list(tmp_path.iterdir()), secret.read_text()) == ([secret], "secret")
    writable = "[p for p in ('/', '/dev/shm', '/usr/lib', sys.prefix) if os.access(p, os.W_OK)]"
    assert attempt(sandbox, f"import os, sys; print({writable})").output == "[]\n"
    assert attempt(sandbox, "import os; print(os.listdir())").output == "['main.py']\n"


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
def test_no_connection_gets_out(sandbox, family):
    with socket.socket(family) as server, socket.socket(family) as control:
        server.bind(("127.0.0.1", 0) if family == socket.AF_INET else f"\0test-{os.getpid()}")
        server.listen()
        server.setblocking(False)
        code = f"import socket; socket.socket({int(family)}).connect({server.getsockname()!r})"
        assert "ConnectionRefusedError" in attempt(sandbox, code).output
        with pytest.raises(BlockingIOError):
            server.accept()
        control.connect(server.getsockname())
        server.accept()[0].close()


@pytest.mark.parametrize(
    ("code", "sign"),
    [
        ("bytearray(1 << 29)", "MemoryError"),
        ("for n in range(64): open(str(n), 'w').write('x' * (1 << 20))", "No space left"),
        ("import os, time\nfor _ in range(50): os.fork() or time.sleep(9)", "BlockingIOError"),
    ],
    ids=["memory", "disk", "processes"],
)
def test_it_cannot_take_more_than_its_share(sandbox, code, sign):
    assert sign in attempt(sandbox, code).output


def test_runaway_code_is_stopped_with_all_that_it_started(sandbox):
    ran = attempt(sandbox, "while True: print('x' * 99)")
    assert (ran.stopped, len(ran.output)) == ("output", 10_000)
    context = Sandbox(Limits(seconds=0.5))
    for code in ("os.fork(); os.setsid()", "os.close(1); os.close(2)"):
        ran = attempt(context, f"import os\ntry: {code}\nexcept OSError: pass\nwhile True: pass")
        assert (ran.stopped, ran.code) == ("time", None)


def test_packages_are_shown_only_when_asked_for(sandbox):
    assert attempt(sandbox, "import pluggy").code == 1
    shown = Sandbox(packages=True, hidden=["iniconfig"])
    assert attempt(shown, "from pluggy import PluginManager").code == 0
    assert attempt(shown, "from iniconfig import IniConfig").code == 1


def test_with_no_sandbox_it_refuses_and_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="apt install bubblewrap"):
        environment("coding").reset()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(InputError, match="does not start: no namespaces"):
        environment("coding").reset()
