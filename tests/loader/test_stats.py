import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import feedline as fl
from tests.clock import LONG, work

pytestmark = pytest.mark.usefixtures("simulated_time")


def nap(n):
    work()
    return n


def test_stats_are_a_flat_dict_of_numbers_from_the_start():
    stats = fl.Loader(fl.items("abc")).stats()
    names = "epoch items seconds items_per_second wait_share retries worker_restarts skips"
    assert json.loads(json.dumps(stats)) == dict.fromkeys(names.split(), 0)


def test_items_add_up_over_epochs_and_leave_out_what_was_not_handed_over():
    pipe = fl.items(range(1000))
    first = fl.Loader(pipe)
    first.advance(300)
    assert first.stats()["items"] == 0
    loader = fl.Loader(pipe, prefetch=50)
    loader.load_state_dict(first.state_dict())
    list(loader)
    run = iter(loader)
    next(run)
    assert (loader.stats()["items"], loader.stats()["epoch"]) == (701, 1)


def test_the_rate_stands_still_between_passes():
    loader = fl.Loader(fl.items(range(3)).map(nap))
    list(loader)
    stats = loader.stats()
    assert stats == loader.stats()
    assert stats["items_per_second"] == 3 / stats["seconds"]
    assert round(stats["seconds"] / LONG) == 3


def test_time_before_the_first_read_of_an_advanced_loader_is_not_counted():
    loader = fl.Loader(fl.items(range(3)))
    loader.advance(1)
    work()
    assert loader.stats()["seconds"] == 0
    assert list(loader) == [1, 2]
    assert 0 < loader.stats()["seconds"] < LONG


def test_the_wait_share_tells_a_slow_loader_from_a_slow_trainer():
    slow_loader, slow_trainer = fl.Loader(fl.items(range(10)).map(nap)), fl.Loader(fl.items(range(10)))
    list(slow_loader)
    for item in slow_trainer:
        nap(item)
    assert slow_loader.stats()["wait_share"] > 0.8
    assert slow_trainer.stats()["wait_share"] < 0.2


def test_the_wait_share_sees_rare_stalls_in_a_fast_loop():
    loader = fl.Loader(fl.items(range(30_000)).map(lambda n: nap(n) if n % 1501 == 1000 else n))
    for _ in loader:
        pass
    assert loader.stats()["wait_share"] > 0.6


def test_skips_go_on_through_a_checkpoint():
    pipe = fl.items([0, 1, 0, 2, 0]).map(lambda n: 1 / n, on_error="skip")
    first, second = fl.Loader(pipe), fl.Loader(pipe)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert second.stats()["skips"] == 1
    list(second)
    assert second.stats()["skips"] == 3


@pytest.mark.parametrize("workers", [0, 1])
def test_retries_are_counted(workers):
    statuses = [502]

    class Flaky(BaseHTTPRequestHandler):
        def do_HEAD(self, status=200):
            self.send_response(status)
            self.send_header("Content-Length", "2")
            self.end_headers()

        def do_GET(self):
            self.do_HEAD(statuses.pop() if statuses and reading else 200)
            self.wfile.write(b"a\n")

    with ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            reading = False
            lines = fl.read_lines(f"http://127.0.0.1:{server.server_port}/a.txt")
            with fl.Loader(lines.map(str.upper).batch(2), workers) as loader:
                reading = True
                assert list(loader) == [["A"]]
        finally:
            server.shutdown()
    assert loader.stats()["retries"] == 1


def test_restarts_are_remembered_after_the_workers_are_gone(tmp_path):
    def dies_once(n):
        if n == 2 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return n

    with fl.Loader(fl.items(range(5)).map(dies_once), workers=1) as loader:
        assert list(loader) == [0, 1, 2, 3, 4]
    assert loader.stats()["worker_restarts"] == 1
