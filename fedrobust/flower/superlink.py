"""Run Flower's SuperLink as a child process on loopback, and hold the coordinator's run on it.

The SuperLink passes messages between the coordinator and members' nodes. The coordinator creates a
``SuperLink``, calls ``open_run``, and then pushes tasks and pulls replies. Nodes' own requests
reach it through ``forward``.

The SuperLink keeps its state in memory, since all that must last is in the ledger. It runs without
a SuperExec, so it executes no app, whoever submits one. The coordinator takes the run's ServerApp
task itself.
"""

import os
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.proto import control_pb2, fab_pb2, message_pb2, runtime_pb2

from fedrobust.errors import FedrobustError
from fedrobust.flower import fleet, internals
from fedrobust.identity import certificates

_MAX_START_SECONDS = 120

# The child exits when its stdin closes. That happens however the parent ends, even by kill -9.
_CHILD_SCRIPT = """
import os, sys, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
from flwr.superlink.cli import flower_superlink
flower_superlink()
"""
# Flower starts a run only from an app. This one names no code that exists, and is never run.
_PLACEHOLDER_APP = b"""
[project]
name = "fedrobust"
version = "1.0.0"
[tool.flwr.app]
publisher = "fedrobust"
components = { serverapp = "none:app", clientapp = "none:app" }
"""


def free_port() -> int:
    """A loopback port that nothing holds at this moment."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
        return int(port)


class SuperLink:
    """A SuperLink process that keeps its certificates and its log in ``folder``.

    Every method may raise ``httpx.HTTPError``, after which this object can only be closed.
    """

    def __init__(self, folder: Path) -> None:
        certificates.issue(folder, ["127.0.0.1"], days=3000)
        tls = ssl.create_default_context(cafile=folder / certificates.AUTHORITY)
        port = free_port()
        self.process = _start_process(folder, port)
        self.run = 0
        """Flower's id for the run, once it is open."""
        self._folder = folder
        self._node_ids: dict[bytes, int] = {}  # by public key
        self._task_headers: dict[str, str] = {}
        self._http = httpx.Client(
            base_url=f"https://127.0.0.1:{port}", verify=tls, timeout=300, trust_env=False
        )

    def open_run(self) -> None:
        """Wait for the process to listen, start a run, and take that run's ServerApp task."""
        self._await_start()
        app_bundle = internals.build_fab_from_files({"pyproject.toml": _PLACEHOLDER_APP})[0]
        start_request = control_pb2.StartRunRequest(fab=fab_pb2.Fab(content=app_bundle))
        answer = self._call("control/start-run", start_request)
        self.run = control_pb2.StartRunResponse.FromString(answer).run_id

        task_request = runtime_pb2.AcquireTaskRequest(supported_task_types=["flwr-serverapp"])
        answer = self._call("runtime/acquire-task", task_request)
        token = runtime_pb2.AcquireTaskResponse.FromString(answer).token
        self._task_headers = {"flwr-task-token": token}
        self._call("runtime/pull-task-input", runtime_pb2.PullTaskInputRequest())

    def heartbeat(self) -> None:
        """Tell the SuperLink that the coordinator is alive, so that the run stays open."""
        answer = self._call("runtime/send-task-heartbeat", runtime_pb2.SendTaskHeartbeatRequest())
        if not runtime_pb2.SendTaskHeartbeatResponse.FromString(answer).success:
            raise httpx.HTTPError("the SuperLink has ended the run")

    def register(self, key: ec.EllipticCurvePublicKey) -> int:
        """Let the node with this key connect, and return its id. This may be called again."""
        pem = fleet.public_pem(key)
        if pem not in self._node_ids:
            request = control_pb2.RegisterNodeRequest(public_key=pem)
            answer = self._call("control/register-node", request)
            self._node_ids[pem] = control_pb2.RegisterNodeResponse.FromString(answer).node_id
        return self._node_ids[pem]

    def forward(self, route: str, credentials: dict[str, str], body: bytes) -> bytes:
        """Post a request with the headers that authenticate its sender, and return the answer."""
        headers = fleet.MEDIA_HEADERS | credentials
        return self._http.post(route, headers=headers, content=body).raise_for_status().content

    def push(self, node: int, frame: bytes) -> str:
        """Queue a task for ``node``, and return the id of its message."""
        message = fleet.build_message(self.run, fleet.SUPERLINK, node, frame)
        request = runtime_pb2.PushAppMessagesRequest(
            messages_list=[message], message_object_trees=[fleet.object_tree(message)]
        )
        self._call("runtime/push-messages", request)
        return message.metadata.message_id

    def pull(self, task: str) -> bytes | None:
        """Return the frame that answers the message ``task``, or None if there is none.

        The SuperLink then forgets the task, if it has been answered or its node has left.
        """
        request = runtime_pb2.PullAppMessagesRequest(message_ids=[task])
        answer = self._call("runtime/pull-messages", request)
        replies = runtime_pb2.PullAppMessagesResponse.FromString(answer).messages_list
        self._confirm_received(task)
        for reply in replies:
            self._confirm_received(reply.metadata.message_id)
        for reply in replies:
            if not reply.HasField("error"):
                return fleet.frame_of(reply)
        return None

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()

    def _confirm_received(self, message_id: str) -> None:
        request = message_pb2.ConfirmMessageReceivedRequest(
            run_id=self.run, message_object_id=message_id
        )
        self._call("runtime/confirm-message-received", request)

    def _call(self, route: str, request: Any) -> bytes:
        """Post one of the coordinator's own requests. Only runtime routes need the task's token."""
        headers = self._task_headers if route.startswith("runtime/") else {}
        return self.forward(f"/v1/{route}", headers, request.SerializeToString())

    def _await_start(self) -> None:
        deadline = time.monotonic() + _MAX_START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self._http.get("/health")
            except httpx.TransportError:
                time.sleep(0.1)
            else:
                return
        exit_code = self.process.poll()
        if exit_code is not None and exit_code < 0:  # it was ended by a signal
            raise httpx.HTTPError("the SuperLink was killed as it started")
        raise FedrobustError(f"Flower's SuperLink did not start. See {self._folder / 'log.txt'}")


def _start_process(folder: Path, port: int) -> subprocess.Popen[bytes]:
    options = {
        "--host": "127.0.0.1",
        "--port": port,
        "--isolation": "process",  # so that it starts no SuperExec of its own
        "--ssl-ca-certfile": folder / certificates.AUTHORITY,
        "--ssl-certfile": folder / certificates.CERTIFICATE,
        "--ssl-keyfile": folder / certificates.PRIVATE_KEY,
    }
    command = [sys.executable, "-c", _CHILD_SCRIPT, "--enable-supernode-auth"]
    for option, value in options.items():
        command += [option, str(value)]
    with (folder / "log.txt").open("wb") as log:
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=log,
            env=os.environ | {"FLWR_HOME": str(folder), "FLWR_LOG_LEVEL": "ERROR"},
            start_new_session=True,
        )
