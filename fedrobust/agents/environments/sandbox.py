"""Run untrusted Python code in a bubblewrap sandbox.

The code sees the interpreter and the system's libraries, read-only, and a scratch folder in memory.
It can write to no folder of the host. It has no network, none of the host's environment variables,
and no other process in view. ``launcher.py`` runs first inside, and sets the limits on resources.
"""

import json
import math
import os
import secrets
import selectors
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedrobust.errors import InputError

_HOW_TO_INSTALL = (
    "Install bubblewrap 0.7 or later, on Linux: `apt install bubblewrap`, `dnf install bubblewrap` "
    "or `conda install -c conda-forge bubblewrap`."
)
_SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")
_FIRST_UNUSED_USER_ID = 1 << 30


@dataclass(frozen=True)
class Limits:
    """What one run in the sandbox may use."""

    seconds: float = 10.0
    memory_mb: int = 1024
    """The address space of each process."""
    processes: int = 16
    """The number of processes and threads together."""
    output: int = 1 << 20
    """Bytes of standard output and standard error together."""
    disk_mb: int = 128
    """The size of the scratch folder. One file may take a quarter of it."""


@dataclass(frozen=True)
class RunResult:
    """How a run in the sandbox ended."""

    output: str
    """Standard output and standard error together."""
    code: int | None
    """The exit code, or None if the run was stopped."""
    stopped: str | None = None
    """The limit at which the run was stopped, "time" or "output", if any."""


class Sandbox:
    """Runs Python scripts, each in a new sandbox."""

    def __init__(
        self, limits: Limits | None = None, *, packages: bool = False, hidden: Collection[str] = ()
    ) -> None:
        """Build the bubblewrap command, and check that it works on this machine.

        Args:
            limits: What each run may use.
            packages: Whether the code may import the packages that are installed with fedrobust.
            hidden: The files and folders among those packages that the code must not see.
        """
        bubblewrap = shutil.which("bwrap")
        if not bubblewrap:
            raise InputError(
                f"An agent's code runs only in a sandbox, and there is none. {_HOW_TO_INSTALL}"
            )
        self.limits = limits or Limits()
        self._is_root = _is_true_root()
        # More runs at once would only share the cores, and run into the limit on time.
        self._free_cores = threading.Semaphore(len(os.sched_getaffinity(0)))
        self._python = os.path.realpath(sys.executable)
        self._package_folders: list[str] = []
        if packages:
            folders = {sysconfig.get_path("purelib"), sysconfig.get_path("platlib")}
            self._package_folders = sorted(filter(os.path.isdir, folders))
        self._command = [
            bubblewrap,
            *self._isolation_options(),
            *self._mount_options(hidden),
            *self._launcher_command(),
        ]

        self_test = self._run({}, ["-c", "print(6 * 7)"], max(30.0, self.limits.seconds))
        if self_test.output != "42\n":
            raise InputError(
                f"The sandbox does not start: {self_test.output.strip()[-300:]}. "
                f"{_HOW_TO_INSTALL} It needs user namespaces, which Docker's default profile and "
                "Ubuntu's AppArmor forbid."
            )

    def run(self, files: Mapping[str, str], *arguments: str) -> RunResult:
        """Run ``python ARGUMENTS`` in a new folder that holds ``files``, given by their paths."""
        return self._run(files, arguments, self.limits.seconds)

    def _run(self, files: Mapping[str, str], arguments: Sequence[str], seconds: float) -> RunResult:
        job = self._launcher_job(files, arguments, seconds)
        with self._free_cores, tempfile.TemporaryFile() as job_file:
            job_file.write(json.dumps(job).encode())
            job_file.seek(0)
            with subprocess.Popen(
                self._command,
                env={},
                cwd="/",
                stdin=job_file,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # Otherwise Ctrl-C would end the sandbox, and look like a failure of the code.
                start_new_session=True,
            ) as process:
                try:
                    return _wait_for(process, time.monotonic() + seconds, self.limits.output)
                finally:
                    process.kill()  # every process that it started dies with its namespace

    def _launcher_job(
        self, files: Mapping[str, str], arguments: Sequence[str], seconds: float
    ) -> dict[str, Any]:
        """What ``launcher.py`` reads from its standard input."""
        user_id = _FIRST_UNUSED_USER_ID + secrets.randbelow(1 << 29) if self._is_root else 0
        return {
            "files": dict(files),
            "arguments": ["-S", "-B", "-u", *arguments],
            "user": user_id,  # with 0, the launcher keeps its user
            "limits": {
                "RLIMIT_AS": self.limits.memory_mb << 20,
                "RLIMIT_NPROC": self.limits.processes,
                "RLIMIT_CPU": math.ceil(seconds) + 1,
                "RLIMIT_FSIZE": (self.limits.disk_mb << 20) // 4,
                "RLIMIT_NOFILE": 64,
                "RLIMIT_CORE": 0,
            },
        }

    def _isolation_options(self) -> Iterator[str]:
        """bubblewrap's options for new namespaces, and for dropping privileges."""
        yield from ("--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts")
        yield from ("--unshare-cgroup-try", "--die-with-parent", "--new-session")
        yield from ("--hostname", "sandbox", "--cap-drop", "ALL")
        if self._is_root:  # the launcher needs these to switch to an unused user, and so loses them
            yield from ("--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID")
        else:
            yield "--unshare-user"

    def _mount_options(self, hidden: Collection[str]) -> Iterator[str]:
        """bubblewrap's options for the file system that the code sees. Their order matters."""
        # The scratch folder comes first, or it would cover a Python that is installed under /tmp.
        yield from ("--size", str(self.limits.disk_mb << 20), "--perms", "1777", "--tmpfs", "/tmp")
        yield from self._read_only_mounts()
        yield from self._masks(hidden)
        yield from ("--dev", "/dev", "--remount-ro", "/dev", "--proc", "/proc")
        yield from ("--remount-ro", "/")

    def _read_only_mounts(self) -> Iterator[str]:
        """Show Python, its libraries, the system's libraries, and any package folders.

        The rest of Python's prefix is not shown, since it can be a project's or a user's folder.
        """
        runtime = {
            *_SYSTEM_LIBRARIES,
            self._python,
            f"{sys.base_prefix}/lib",
            sysconfig.get_path("stdlib"),
        }
        runtime_paths = set(map(Path, runtime))
        created = {Path("/tmp")}
        for path in sorted({*filter(os.path.exists, runtime), *self._package_folders}):
            parents = Path(path).parents
            if any(parent in created and parent in runtime_paths for parent in parents):
                continue  # it is inside a folder that is already mounted
            # If bubblewrap made the parent folders by itself, only root could enter them.
            for parent in reversed(parents[:-1]):
                if parent not in created:
                    yield from ("--perms", "0755", "--dir", str(parent))
                    created.add(parent)
            yield from ("--ro-bind", path, path)
            created.add(Path(path))

    def _masks(self, hidden: Collection[str]) -> Iterator[str]:
        """Cover the ``hidden`` packages, and the base Python's packages unless they are shown."""
        masked = [Path(folder, name) for folder in self._package_folders for name in hidden]
        base_prefix = {"base": sys.base_prefix, "platbase": sys.base_prefix}
        base_packages = sysconfig.get_path("purelib", vars=base_prefix)
        if base_packages not in self._package_folders:
            masked.append(Path(base_packages))
        for path in masked:
            if path.is_dir():
                yield from ("--tmpfs", str(path), "--remount-ro", str(path))
            elif path.is_file():
                yield from ("--ro-bind", os.devnull, str(path))

    def _launcher_command(self) -> Iterator[str]:
        """The environment variables, and the command that bubblewrap runs."""
        variables = {
            "HOME": "/tmp",
            "PYTHONHASHSEED": "0",
            "PYTHONUTF8": "1",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(self._package_folders),
        }
        for name, value in variables.items():
            yield from ("--setenv", name, value)
        launcher = Path(__file__).with_name("launcher.py").read_text()
        yield from (self._python, "-I", "-S", "-c", launcher)


def _wait_for(process: "subprocess.Popen[bytes]", deadline: float, max_bytes: int) -> RunResult:
    """Collect the output until the process ends, the deadline passes, or there is too much."""
    assert process.stdout is not None
    output = bytearray()
    stopped = None
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while True:
            if time.monotonic() > deadline or not selector.select(deadline - time.monotonic()):
                stopped = "time"
                break
            chunk = os.read(process.stdout.fileno(), 1 << 16)
            if not chunk:
                break
            output += chunk
            if len(output) > max_bytes:
                stopped = "output"
                break

    text = output[:max_bytes].decode(errors="replace")
    if stopped:
        return RunResult(text, code=None, stopped=stopped)
    try:  # a process can close its output and keep running
        return RunResult(text, process.wait(max(0.1, deadline - time.monotonic())))
    except subprocess.TimeoutExpired:
        return RunResult(text, code=None, stopped="time")


def _is_true_root() -> bool:
    """Whether this is the host's root. The kernel limits a user namespace's root like any user."""
    return os.geteuid() == 0 and Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]
