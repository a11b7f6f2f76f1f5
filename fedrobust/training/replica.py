"""The program of a replica: the process that ``replicas.py`` starts for each further device.

It loads the model, reports that it is ready, and then trains on each turn from its standard input.
"""

import os
import sys

import torch
from pydantic import TypeAdapter

from fedrobust.errors import FedrobustError
from fedrobust.training import devices
from fedrobust.training.learner import Learner
from fedrobust.training.replicas import READY, ProcessGroup, ReplicaArguments, read_turns

_STDOUT, _STDERR = 1, 2


def main(arguments: ReplicaArguments) -> None:
    main_process = os.getppid()
    with os.fdopen(os.dup(_STDOUT), "wb") as to_main_process:
        os.dup2(_STDERR, _STDOUT)  # what libraries print must not reach that pipe
        torch.set_num_threads(arguments.threads)
        device = torch.device(arguments.model.device)
        if devices.has_cuda_libraries(device):
            torch.cuda.set_device(device)
        learner = Learner(arguments.model, arguments.lora)
        to_main_process.write(READY)
    process_group = ProcessGroup(
        arguments.store,
        arguments.rank,
        arguments.size,
        device,
        is_broken=lambda: os.getppid() != main_process,
    )
    for turn in read_turns(sys.stdin.buffer):
        learner.take_steps(turn, process_group)


if __name__ == "__main__":
    try:
        main(TypeAdapter(ReplicaArguments).validate_json(sys.argv[1]))
    except (FedrobustError, torch.OutOfMemoryError) as error:
        sys.exit(f"Error: {error}")
