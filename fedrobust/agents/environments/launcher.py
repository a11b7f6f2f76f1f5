"""The first program inside the sandbox. It sets the limits, writes the files, and runs the script.

``sandbox.py`` passes this file as text to a bare Python, so it imports nothing of fedrobust. The
job comes as JSON on standard input.
"""

import json
import os
import resource
import sys

if __name__ == "__main__":
    job = json.load(sys.stdin)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    if job["user"]:  # give up root, whose processes the kernel does not limit in number
        os.setgroups([])
        os.setgid(job["user"])
        os.setuid(job["user"])

    for name, limit in job["limits"].items():
        kind = getattr(resource, name)
        _, hard_limit = resource.getrlimit(kind)
        if hard_limit >= 0:  # a negative value means no limit
            limit = min(hard_limit, limit)
        resource.setrlimit(kind, (limit, limit))

    os.mkdir("/tmp/agents-workspace")  # noqa: PTH102 (pathlib is slow to import)
    os.chdir("/tmp/agents-workspace")
    for path, text in job["files"].items():
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)  # noqa: PTH103, PTH120
        with open(path, "wb") as file:  # noqa: PTH123
            file.write(text.encode(errors="surrogateescape"))

    os.execv(sys.executable, [sys.executable, *job["arguments"]])
