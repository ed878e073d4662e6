"""Starts a local Ray that talks to nothing but loopback, and runs the scenarios named on the command line.

It is a program of its own because Ray's threads and signal handlers would outlast the test.
"""

import ctypes
import json
import os
import signal
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np

import feedline as fl
from feedline.io.reading.opening import Storage
from feedline.ray import RayWorkers

NODE = {"num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100 * 2**20, "node_ip_address": "127.0.0.1"}


class Row:
    def __init__(self, n):
        self.n = n


def actor_id(item):
    import ray

    return ray.get_runtime_context().get_actor_id()


def until_error(loader):
    seen = []
    try:
        with loader:
            for item in loader:
                seen.append(item)
    except Exception as error:
        return len(seen), type(error).__name__, str(error)
    return len(seen), None, None


def writing():
    """Each document is its number, and then the process that made it."""
    documents = fl.items(range(40)).map(lambda n: [n, os.getpid()])
    with tempfile.TemporaryDirectory() as folder, fl.Loader(documents, workers=RayWorkers(2), lanes=4) as loader:
        paths = fl.write_shards(loader, f"{folder}/{{lane}}-{{}}.bin", max_items=6, resume=True)
        numbers, makers = zip(*fl.read_tokens(paths).map(np.ndarray.tolist), strict=True)
    return {"files": len(paths), "numbers": sorted(numbers), "made here": os.getpid() in makers}


def same_stream():
    rows = fl.items([Row(n) for n in range(120)]).shuffle()
    pipe = rows.random_map(lambda row, rng: np.full(9000, row.n + rng.random())).batch(4).collate()
    with fl.Loader(pipe, workers=RayWorkers(2), seed=3) as loader:
        run = iter(loader)
        batches = [next(run) for _ in range(7)]
        state = json.loads(json.dumps(loader.state_dict()))
        batches += run
    resumed = fl.Loader(pipe)
    resumed.load_state_dict(state)
    streams = {"ray": batches, "local": fl.Loader(pipe, seed=3), "resumed": resumed}
    result = {name: [batch[:, -1].tolist() for batch in stream] for name, stream in streams.items()}
    return result | {"writable": all(batch.flags.writeable for batch in batches)}


def lost_actor():
    pipe = fl.items(range(200)).map(lambda n: time.sleep(0.003) or (n, os.getpid(), actor_id(n)))
    rows = []
    with fl.Loader(pipe, workers=RayWorkers(2), prefetch=0) as loader:
        for row in loader:
            rows.append(row)
            if row[0] == 3:
                os.kill(row[1], signal.SIGKILL)
        return {"rows": rows, "restarts": loader.stats()["worker_restarts"]}


def failing(fault, **options):
    def faulty(n):
        return fault() if n == 17 else n

    return until_error(fl.Loader(fl.items(range(40)).map(faulty), workers=RayWorkers(1), **options))


def failures():
    return {
        "raises": failing(lambda: 1 / 0),
        "kills": failing(lambda: os.kill(os.getpid(), signal.SIGKILL)),
        "hangs": failing(lambda: time.sleep(100), timeout=2),
        "hangs with the GIL": failing(lambda: ctypes.PyDLL(None).sleep(100), timeout=2),
        "no room": until_error(fl.Loader(fl.items([1]).map(abs), RayWorkers(1, num_cpus=64, startup_timeout=0.5))),
    }


def node_of(record):
    import ray

    return record, ray.get_runtime_context().get_node_id()


def lanes_on_nodes(cluster, folder):
    """Four lanes of files on two nodes. One node is killed, and a new one joins later."""
    for part in range(4):
        lines = [json.dumps(n) if n % 97 else "{" for n in range(5000 * part, 5000 * (part + 1))]
        Path(folder, f"{part}.jsonl").write_text("\n".join(lines))
    records = fl.read_jsonl(f"{folder}/*.jsonl", on_error="skip").shuffle(buffer_size=100)
    options = {"lanes": 4, "uneven": "keep"}
    nodes = {node.node_id: node for node in cluster.worker_nodes}
    found, used, killed = [], [], None
    pipe = records.map(lambda record: time.sleep(2e-4) or node_of(record)).batch(20)
    with fl.Loader(pipe, workers=RayWorkers(2), **options) as loader:
        for batch in loader:
            found.append([record for record, _ in batch])
            used.append(batch[0][1])
            if killed is None and len(set(used)) == 2:
                cluster.remove_node(nodes[killed := used[-1]], allow_graceful=False)
        stats = loader.stats()
        joined = cluster.add_node(num_cpus=1, **NODE).node_id
        while joined not in {batch[0][1] for batch in loader}:
            pass
    plain = fl.Loader(records.batch(20), **options)
    same = found == list(plain)
    return {
        "same": same,
        "skips": [stats["skips"], plain.stats()["skips"]],
        "restarts": stats["worker_restarts"],
        "killed": killed,
        "last": used[-4:],
        "nodes": list(nodes),
    }


def files_that_nodes_lack(folder):
    """Each actor has a /proc/self of its own, so there this path leads nowhere."""
    Path(folder, "own.jsonl").write_text("1\n2\n3\n")
    os.dup2(os.open(folder, os.O_RDONLY), 900)
    Path(folder, "link").symlink_to("/proc/self/fd/900")
    with fl.Loader(fl.read_jsonl(f"{folder}/link/own.jsonl").map(hex).batch(2), workers=RayWorkers(1)) as loader:
        return list(loader)


def failing_lane():
    def faulty(n):
        return os.kill(os.getpid(), signal.SIGKILL) if n == 5 else n

    return until_error(fl.Loader(fl.items(range(9)).shuffle(buffer_size=1).map(faulty), workers=RayWorkers(1)))


def write_numbers(path, numbers):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(f"{n}\n" for n in numbers))
    return str(path)


def slowly(n):
    """The record, and the actor and node that it has passed through."""
    import ray

    time.sleep(0.002)
    if n % 50 == 7:
        raise ValueError("damaged")
    context = ray.get_runtime_context()
    return n, context.get_actor_id(), context.get_node_id()


def sound(count):
    return [n for n in range(count) if n % 50 != 7]


def one_lane_on_nodes(cluster, folder):
    """A host on one node, with a helper beside it and one on the other. The host's node is killed."""
    import ray

    pipe = fl.read_jsonl(write_numbers(f"{folder}/one/0.jsonl", range(500))).cycle().map(slowly, on_error="skip")
    nodes = {node.node_id: node for node in cluster.worker_nodes}
    rows, opened = [], []
    with patch.object(Storage, "open", opened.append), fl.Loader(pipe.batch(10), workers=RayWorkers(2)) as loader:
        run = iter(loader)
        while len({actor for _, actor, _ in rows}) < 3:
            rows += next(run)
        actors = list({actor: node for _, actor, node in rows}.values())
        free = ray.available_resources().get("CPU", 0)
        cluster.remove_node(nodes[actors[0]], allow_graceful=False)
        while len({actor for _, actor, _ in rows}) < 4:
            rows += next(run)
        stats, plan = loader.stats(), loader.explain()
    cluster.add_node(num_cpus=1, **NODE)
    return {
        "same": [n for n, _, _ in rows] == (sound(500) * (len(rows) // 490 + 1))[: len(rows)],
        "skips": [stats["skips"], sum(n % 50 == 8 for n, _, _ in rows)],
        "restarted": stats["worker_restarts"] > 0,
        "on the host's node": sorted(node == actors[0] for node in actors),
        "free CPUs": free,
        "opened here": opened,
        "plan": plan,
    }


def later_file_that_nodes_lack(folder):
    """The hosts and their helpers hold the whole cluster when one of two lanes comes to that file."""
    write_numbers(f"{folder}/late/own.jsonl", range(5000, 5100))
    os.dup2(os.open(f"{folder}/late", os.O_RDONLY), 901)
    Path(folder, "late link").symlink_to("/proc/self/fd/901")
    # Through a map, so that the hosts cannot know the files beforehand.
    first, last = (write_numbers(f"{folder}/late/{n}.jsonl", range(n, n + 1400 + n // 3)) for n in (0, 1400))
    paths = fl.items(range(3)).map([first, last, f"{folder}/late link/own.jsonl"].__getitem__).sharding_filter()
    pipe, opened, real = fl.read_jsonl(paths).map(lambda n: time.sleep(0.005) or n).batch(10), [], Storage.open
    workers = RayWorkers(4, num_cpus=0.5, startup_timeout=60)
    with (
        patch.object(Storage, "open", lambda *given, **named: opened.append(given[1]) or real(*given, **named)),
        fl.Loader(pipe, workers=workers, lanes=2, uneven="keep") as loader,
    ):
        found = [(batch, bool(opened)) for batch in loader]
    batches, read_here = zip(*found, strict=True)
    same = list(batches) == list(fl.Loader(fl.read_jsonl(paths).batch(10), lanes=2, uneven="keep"))
    return {"same": same, "read here": [read_here[100], read_here[-1]]}


def other_copy_on_nodes(folder):
    """The same path leads each process to its own working directory, and the nodes' is the cluster's home."""
    write_numbers(f"{folder}/copy.jsonl", [7, 8, 9])
    os.chdir(Path(write_numbers(f"{folder}/trainer/copy.jsonl", [1, 2, 3])).parent)
    Path(folder, "cwd").symlink_to("/proc/self/cwd")
    fl.write_shards(fl.items([[1, 2], [3]]), "only-here-{}.bin")
    pipes = {
        "listed": fl.read_jsonl(f"{folder}/cwd/copy.jsonl"),
        "in a list": fl.read_jsonl(fl.items([f"{folder}/cwd/copy.jsonl"])),
        "indexed": fl.read_tokens(f"{folder}/cwd/only-here-*.bin").pack(1).map(lambda row: row["tokens"][0]),
    }
    found = {}
    for name, pipe in pipes.items():
        with fl.Loader(pipe.map(hex), workers=RayWorkers(2)) as loader:
            found[name] = list(loader)
    return found


def new_weights(folder):
    """Such a resume reads in this process until its buffers are full, and only then goes to a host."""
    paths = {name: write_numbers(f"{folder}/mix/{name}", range(at, at + 99)) for name, at in [("a", 0), ("b", 100)]}

    def mixed(weight):
        sources = {name: fl.read_jsonl(path) for name, path in paths.items()}
        return fl.mix(sources, {"a": weight, "b": 1}).map(lambda n: n + 0 * os.getpid()).shuffle(buffer_size=9)

    first, streams = fl.Loader(mixed(1)), []
    list(islice(first, 40))
    for workers in 0, RayWorkers(2, num_cpus=2, startup_timeout=60):
        with fl.Loader(mixed(5), workers=workers) as loader:
            loader.load_state_dict(first.state_dict(), allow_changes=True)
            streams.append(list(loader))
    return streams


def hanging_helper(folder):
    """It hangs only in an actor other than the first to have called it, so in a helper."""

    def faulty(n):
        time.sleep(0.002)
        if (first := Path(folder, "first actor")).exists() and first.read_text() != actor_id(n):
            time.sleep(100)
        first.write_text(actor_id(n))

    numbers = fl.read_jsonl(write_numbers(f"{folder}/hang/0.jsonl", range(100))).cycle()
    return until_error(fl.Loader(numbers.map(faulty), workers=RayWorkers(2), timeout=3))


def profiled(folder):
    pipe = fl.read_jsonl(write_numbers(f"{folder}/one/0.jsonl", range(500))).cycle().map(slowly, on_error="skip")
    with fl.Loader(pipe.batch(10), workers=RayWorkers(2)) as loader:
        return fl.profile(loader, seconds=8).bottleneck


def lanes_for_all_actors(cluster, home):
    return {"lanes": lanes_on_nodes(cluster, home), "lacking": files_that_nodes_lack(home), "kills": failing_lane()}


def fewer_lanes(cluster, home):
    results = {"one lane": one_lane_on_nodes(cluster, home)}
    results |= {each.__name__: each(home) for each in (later_file_that_nodes_lack, hanging_helper, profiled)}
    results["other_copy_on_nodes"] = other_copy_on_nodes(home)
    cluster.add_node(num_cpus=2, **NODE)  # It has room for one of the next scenario's actors.
    return results | {"new_weights": new_weights(home)}


def on_several_nodes(home, scenario):
    import ray
    from ray.cluster_utils import Cluster

    os.environ["RAY_TMPDIR"] = home
    os.chdir(home)
    head = {"num_cpus": 0, "include_dashboard": False, **NODE}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, **NODE)
        ray.init(cluster.address, _node_ip_address="127.0.0.1")
        results = scenario(cluster, home)
        while ray.available_resources().get("CPU") != ray.cluster_resources()["CPU"]:  # every actor has been ended
            time.sleep(0.05)
        return results
    finally:
        ray.shutdown()
        cluster.shutdown()


def main(report, *scenarios):
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks cloud metadata addresses who its provider is, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        # The second variable keeps Ray on loopback. It would otherwise look for a route to a public address.
        os.environ.update(HOME=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
        import ray

        if scenarios[0] == "several_nodes":
            Path(report).write_text(json.dumps(on_several_nodes(home, globals()[scenarios[1]])))
            return
        results = {"before_init": until_error(fl.Loader(fl.items([1]).map(abs), workers=RayWorkers(1)))}
        ray.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},
            include_dashboard=False,
            object_store_memory=100 * 2**20,
            _node_ip_address="127.0.0.1",
            _temp_dir=home,
        )
        try:
            results |= {name: globals()[name]() for name in scenarios}
            while ray.available_resources().get("CPU") != 2:  # every actor has been ended
                time.sleep(0.05)
        finally:
            ray.shutdown()
    Path(report).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
