import os
import signal
import time

import pytest

from feedline.core.errors import WorkerError
from feedline.workers.hosts import Hosts, report_progress
from feedline.workers.pool import Cancelled
from tests.workers.probes import until


def counting(worker_id, mark):
    """Yields `step(n)` for n up to 8. The mark carries the step, so that the tests can share hosts."""
    step, start = mark
    for n in range(start, 8):
        yield step(n), (step, n + 1)


@pytest.fixture(scope="module")
def hosts():
    hosts = Hosts(counting, 2, initializer=lambda *identity: os.environ.update(IDENTITY=str(identity)))
    yield hosts
    hosts.close()


def test_each_host_knows_who_it_is_and_serves_pass_after_pass(hosts):
    def who(n):
        return os.environ["IDENTITY"], os.getpid()

    first = [next(hosts.open(worker_id, (who, 0)))[0] for worker_id in (0, 1)]
    assert [identity for identity, _ in first] == ["(0, 2)", "(1, 2)"]
    assert [item for item, _ in hosts.open(1, (who, 5))] == [first[1]] * 3


def test_a_host_reads_only_so_far_ahead(hosts, tmp_path):
    hosted = hosts.open(0, (lambda n: (tmp_path / str(n)).touch(), 0))
    next(hosted)
    until((tmp_path / "2").exists)
    assert len(list(hosts.open(0, (int, 0)))) == 8
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "2"]
    with pytest.raises(Cancelled):
        next(hosted)


def test_a_dead_host_goes_on_from_the_last_delivered_mark(hosts):
    seen, before = [], hosts.restarts
    for (n, pid), _ in hosts.open(0, (lambda n: (n, os.getpid()), 0)):
        seen.append(n)
        if n == 2:
            os.kill(pid, signal.SIGKILL)
    assert (seen, hosts.restarts) == (list(range(8)), before + 1)


def test_an_item_that_keeps_killing_its_host_is_an_error(hosts):
    with pytest.raises(WorkerError, match=r"killed its worker 3 times .* in worker 1, after 3 items"):
        list(hosts.open(1, (lambda n: os._exit(1) if n == 3 else n, 0)))


def test_an_exception_keeps_its_type_and_is_never_followed_by_a_clean_end(hosts):
    hosted = hosts.open(0, (lambda n: 1 // (1 - n), 0))
    assert next(hosted)[0] == 1
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            next(hosted)


def test_reported_progress_holds_off_the_timeout(closing):
    def skipping(worker_id, mark):
        for _ in range(70):
            time.sleep(0.01)
            report_progress()
        yield "found", None
        time.sleep(100)

    hosted = closing(Hosts(skipping, 1, timeout=0.5)).open(0, None)
    assert next(hosted) == ("found", None)
    with pytest.raises(WorkerError, match=r"timeout=0\.5 s"):
        next(hosted)
