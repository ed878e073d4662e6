"""Shards from a distant server."""

import http.server
import io
import multiprocessing
import os
import random
import re
import tarfile
import time
from contextlib import contextmanager, suppress
from functools import partial

from bench.harness import Bench, dataset, workload

SAMPLES = 10_000
SAMPLE_BYTES = 1000


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `/<delay in ms>/<file>`, with ranges."""

    def do_GET(self):
        _, delay, name = self.path.split("/")
        time.sleep(int(delay) / 1000)
        with open(os.path.join(self.server.folder, name), "rb") as file, suppress(ConnectionError):
            size = os.fstat(file.fileno()).st_size
            asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            start = int(asked[1]) if asked else 0
            stop = min(size, int(asked[2]) + 1) if asked and asked[2] else size
            self.send_response(206 if asked else 200)
            self.send_header("Content-Length", stop - start)
            self.send_header("ETag", f'"{name}"')
            if asked:
                self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
            self.end_headers()
            if self.command == "GET":
                self.connection.sendfile(file, start, stop - start)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


def serve(folder, ports):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.folder = folder
        ports.put(server.server_port)
        server.serve_forever()


@contextmanager
def serving(folder):
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=serve, args=(folder, ports := context.Queue()), daemon=True)
    process.start()
    try:
        yield f"http://127.0.0.1:{ports.get(timeout=60)}"
    finally:
        process.kill()
        process.join()


def write_shard(folder):
    rng = random.Random(0)
    with tarfile.open(folder / "shard.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        for number in range(SAMPLES):
            for extension, content in (("bin", rng.randbytes(SAMPLE_BYTES)), ("cls", b"7")):
                member = tarfile.TarInfo(f"{number:06}.{extension}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    for number in range(100):
        os.link(folder / "shard.tar", folder / f"{number:02}.tar")


def read(root, shards):
    import feedline as fl

    return sum(1 for _ in fl.read_webdataset(f"{root}/{{00..{shards - 1:02}}}.tar"))


@workload("Tar shards of 25 MB over HTTP, 50 ms before each reply, listing included")
def distant_shards(bench: Bench) -> None:
    shards = bench.size(12, quick=3)
    with serving(dataset(f"http-shards-{SAMPLES}", write_shard)) as url:
        sides = {"50 ms": partial(read, f"{url}/50", shards), "no delay": partial(read, f"{url}/0", shards)}
        bench.race(sides, unit="samples", rounds=3).rate("50 ms", "no delay", at_least=0.8)
