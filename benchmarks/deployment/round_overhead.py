"""What a round costs beyond its training: fedrobust beside a plain Flower deployment."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.common.measuring import FIXED, publish, table
from fedrobust.flower.superlink import free_port
from fedrobust.ledger.history import History
from fedrobust.simulation.rehearsal.cluster import LocalCluster
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.training.settings import DEFAULT_MODEL

ROUNDS = 4
JOB = FIXED | {
    "members.count": 1,
    "rounds": ROUNDS,
    "train.steps": 1,
    "train.batch_size": 1,
    "data.train_rows": 8,
    "data.test_rows": 1,
}

METHOD = """\
One member with SmolLM2-135M, and the median time from one merge to the next. fedrobust's includes
TLS, signatures, the ledger, a training step and an evaluation on one row each. The plain app runs
on `flower-superlink` and `flower-supernode` with their defaults and no TLS. For each message it
loads the model and the adapter and sends the adapter back, and does not train at all."""

PROJECT = """\
[project]
name = "plain"
version = "1.0.0"
[tool.flwr.app]
publisher = "bench"
components = { serverapp = "plain:server", clientapp = "plain:client" }
"""
APP = f"""\
import time
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()

@client.train()
def train(message, context):
    import peft, transformers
    base = transformers.AutoModelForCausalLM.from_pretrained(
        {DEFAULT_MODEL!r}, dtype="float32", use_kernels=False
    )
    modules = ["q_proj", "v_proj", "o_proj", "down_proj"]
    config = peft.LoraConfig(target_modules=modules, layers_to_transform=[26, 27, 28, 29])
    model = peft.get_peft_model(base, config)
    peft.set_peft_model_state_dict(model, message.content["arrays"].to_torch_state_dict())
    arrays = ArrayRecord(peft.get_peft_model_state_dict(model))
    return Message(RecordDict(dict(arrays=arrays)), reply_to=message)

@server.main()
def main(grid, context):
    while not (nodes := list(grid.get_node_ids())):
        time.sleep(0.1)
    content = RecordDict(dict(arrays=ArrayRecord()))
    for _ in range({ROUNDS}):
        (reply,) = grid.send_and_receive([Message(content, nodes[0], "train")])
        content = reply.content
        print("merged at", time.time(), flush=True)
"""


def run_plain_flower(folder: Path) -> list[float]:
    """Deploy the plain app, and return the time of each merge.

    The children inherit the switches that importing ``fedrobust.flower`` set on telemetry.
    """
    port = free_port()
    link = f"127.0.0.1:{port}"
    tools = Path(sys.executable).parent
    (folder / "plain").mkdir()
    (folder / "plain" / "pyproject.toml").write_text(PROJECT)
    (folder / "plain" / "plain.py").write_text(APP)
    (folder / "config.toml").write_text(f'[superlink.here]\naddress = "{link}"\ninsecure = true\n')
    environment = os.environ | {"FLWR_HOME": str(folder), "PATH": f"{tools}:{os.environ['PATH']}"}
    local = ["--insecure", "--host", "127.0.0.1", "--port"]
    with ExitStack() as stack:
        for command in (
            ["flower-superlink", *local, str(port)],
            ["flower-supernode", *local, str(free_port()), "--superlink", link],
        ):
            process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.terminate)
            time.sleep(8)
        run = ["flwr", "run", str(folder / "plain"), "here", "--stream"]
        lines = subprocess.check_output(run, env=environment, text=True, timeout=600).splitlines()
    return [float(line.split()[-1]) for line in lines if "merged at" in line]


def run_fedrobust(folder: Path) -> list[float]:
    """Deploy fedrobust, and return the time of each merge."""
    cluster = LocalCluster(load_scenario(JOB), folder / "stage")
    cluster.run_to_end()
    return [record.seconds for record in History.read(cluster.run).rounds]


def median_gap(times: list[float]) -> float:
    return median(later - earlier for earlier, later in pairwise(times))


def main(folder: Path) -> None:
    fedrobust_seconds = median_gap(run_fedrobust(folder))
    flower_seconds = median_gap(run_plain_flower(folder))
    rows = [
        ["fedrobust", fedrobust_seconds, 1.0],
        ["Plain Flower", flower_seconds, flower_seconds / fedrobust_seconds],
    ]
    header = ["", "Seconds a round", "× fedrobust"]
    publish("round-overhead", "The overhead of a round", METHOD, table(header, rows))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
