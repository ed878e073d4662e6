"""Runs a function on several real ranks, over gloo on loopback. They are forked, so torch is imported only once."""

import json
import os
import socket
import subprocess
import sys
import traceback
from pathlib import Path


def launch(module, function, world_size, folder):
    """Each rank's exit status, and what it passed to `record`, by name."""
    command = [sys.executable, "-m", __name__, module, function, str(world_size), str(folder)]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    with subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[3], start_new_session=True) as job:
        try:
            job.wait(timeout=110)
        except BaseException:
            os.killpg(job.pid, 9)
            raise
    results = {}
    for rank in range(world_size):
        for line in (folder / f"rank-{rank}.jsonl").read_text().splitlines():
            name, value = json.loads(line)
            results.setdefault(name, [None] * world_size)[rank] = value
    return json.loads((folder / "statuses.json").read_text()), results


def _run_rank(function, rank, world_size, listener, folder):
    import torch.distributed as dist

    def record(name, value):
        with open(folder / f"rank-{rank}.jsonl", "a") as file:
            print(json.dumps([name, value]), file=file)

    # In torch 2.5, the store that is built on libuv does not take a socket.
    own = {"master_listen_fd": listener.fileno(), "use_libuv": False} if rank == 0 else {}
    store = dist.TCPStore("127.0.0.1", listener.getsockname()[1], world_size, rank == 0, **own)
    listener.detach()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    try:
        function(rank, record, folder)
    except Exception:
        record("crash", traceback.format_exc())
        raise


def main(module, function, world_size, folder):
    import importlib

    import torch.distributed  # noqa: F401

    function = getattr(importlib.import_module(module), function)
    listener = socket.create_server(("127.0.0.1", 0))
    children = []
    for rank in range(world_size):
        (folder / f"rank-{rank}.jsonl").touch()
        if (pid := os.fork()) == 0:
            # Returning lets the interpreter exit as a trainer's would, with whatever is still open.
            return _run_rank(function, rank, world_size, listener, folder)
        children.append(pid)
    statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]
    (folder / "statuses.json").write_text(json.dumps(statuses))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
