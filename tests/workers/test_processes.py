import gc
import os
import signal
import subprocess
import sys
import threading
import time
import types

import psutil
import pytest

from feedline.core.errors import WorkerError
from feedline.workers.pool import Cancelled, Job, Lost
from feedline.workers.processes import ProcessPool
from tests.workers.probes import CALL, gone, output_of, run, script, until


def test_a_task_does_not_wait_behind_a_slow_one_while_a_worker_is_free(pool, tmp_path):
    slow = pool.submit(CALL, lambda: until((tmp_path / "go").exists))
    quick = [pool.submit(CALL, lambda n=n: n) for n in range(6)]
    assert [ticket.result() for ticket in quick] == [0, 1, 2, 3, 4, 5]
    assert not slow.done()
    (tmp_path / "go").touch()
    assert slow.result() is True


def test_each_task_runs_once_though_tasks_are_taken_back(pool, tmp_path):
    def log(n, beacon):
        time.sleep(0.003 * (n % 7 == 0))
        with open(tmp_path / "log", "a") as file:
            file.write(f"{n}\n")

    job = Job(log, "log")
    for start in range(0, 200, 5):
        for ticket in [pool.submit(job, n) for n in range(start, start + 5)]:
            ticket.result()
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(200))


def test_a_cancelled_task_that_has_not_started_never_runs(closing, tmp_path):
    pool = closing(ProcessPool(1))
    first = pool.submit(CALL, lambda: ((tmp_path / "began").touch(), until((tmp_path / "go").exists)))
    second = pool.submit(CALL, (tmp_path / "ran").touch)
    until((tmp_path / "began").exists)
    second.cancel()
    until(lambda: len(pool._dispatcher._workers[0].tasks) == 1)
    (tmp_path / "go").touch()
    first.result()
    assert run(pool, (tmp_path / "ran").exists) is False


def test_a_killed_worker_is_replaced_and_its_tasks_are_sent_again(pool, tmp_path):
    def die_once():
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return "survived"

    before = pool.restarts
    tickets = [pool.submit(CALL, die_once), *(pool.submit(CALL, lambda n=n: n) for n in range(4))]
    assert [ticket.result() for ticket in tickets] == ["survived", 0, 1, 2, 3]
    assert pool.restarts == before + 1


def test_an_item_that_kills_three_workers_is_named(pool):
    with pytest.raises(Lost, match=r"killed its worker 3 times \(last: exit status 9\)") as caught:
        run(pool, lambda: os._exit(9))
    assert (caught.value.element, caught.value.step, caught.value.number) == (4, 1, 77)
    assert run(pool, lambda: "still serving") == "still serving"


def test_a_death_is_noticed_though_a_grandchild_keeps_the_socket_open(closing):
    def die_behind_a_child():
        if os.fork() == 0:
            time.sleep(100)
        os._exit(1)

    with pytest.raises(Lost, match="killed its worker"):
        run(closing(ProcessPool(1)), die_behind_a_child)


def test_workers_that_cannot_start_give_an_error_and_no_loop(closing, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    pool = closing(ProcessPool(1))
    with pytest.raises(WorkerError, match=r"3 in a row died while starting \(last: exit status 1\)"):
        run(pool, int)
    assert pool.restarts == 3


def test_replacements_that_cannot_start_get_more_tries_and_then_an_error(closing, monkeypatch):
    pool = closing(ProcessPool(1))
    worker = run(pool, os.getpid)
    monkeypatch.setattr(sys, "executable", "false")
    os.kill(worker, signal.SIGKILL)
    with pytest.raises(WorkerError, match="10 in a row died while starting"):
        run(pool, int)


def test_a_missing_interpreter_is_an_error(closing, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.raises(WorkerError, match="FileNotFoundError"):
        run(closing(ProcessPool(1)), int)


def test_a_job_whose_set_up_kills_workers_fails_alone(closing):
    class Fatal:
        def prepare(self):
            os._exit(3)

    pool = closing(ProcessPool(1))
    with pytest.raises(WorkerError, match="died while setting up the model"):
        pool.submit(Job(Fatal(), "the model"), None).result()
    assert run(pool, lambda: 1) == 1


def test_the_timeout_counts_from_the_last_progress_and_kills_the_worker(closing):
    class Steady:
        def prepare(self):
            time.sleep(0.6)

        def __call__(self, count, beacon):
            for n in range(count):
                beacon[0] = n
                time.sleep(0.01)
            return os.getpid()

    pool = closing(ProcessPool(1, timeout=0.5))
    pid = pool.submit(Job(Steady(), "steady"), 70).result()
    with pytest.raises(Lost, match=r"ran for more than timeout=0\.5 s") as caught:
        run(pool, lambda: time.sleep(100))
    assert (caught.value.timed_out, caught.value.number) == (True, 77)
    assert gone(pid)


def test_a_part_that_cannot_be_pickled_is_named_at_the_start(pool):
    lock = threading.Lock()
    with pytest.raises(WorkerError, match=r'(?s)map\(guarded\) cannot be sent.*inline=True.*start_method="fork"'):
        pool.start([Job(lambda *_: lock, "fused", [("map(fine)", abs), ("map(guarded)", lambda x: lock)])])


def test_a_part_that_cannot_be_loaded_is_named(pool):
    class Brittle:
        def __reduce__(self):
            return int, ("brittle",)

    part = Brittle()
    with pytest.raises(WorkerError, match=r"map\(brittle\) cannot be loaded in a worker: ValueError"):
        pool.submit(Job(lambda *_: part, "fused", [("map(fine)", abs), ("map(brittle)", part)]), 0).result()


def test_what_cannot_travel_either_way_is_reported(pool):
    with pytest.raises(Lost, match="gave a result that cannot be pickled") as caught:
        run(pool, lambda: threading.Lock())
    assert caught.value.unsendable
    with pytest.raises(Lost, match="cannot be pickled for a worker"):
        pool.submit(CALL, threading.Lock()).result()


def test_a_function_of_a_module_that_is_not_on_the_path_travels_by_value(pool, tmp_path, monkeypatch):
    module = types.ModuleType("loaded_from_a_path")
    module.__file__ = str(tmp_path / "plugin.py")
    exec("def answer(): return 42", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    assert run(pool, module.answer) == 42


@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_classes_of_the_main_program_are_the_same_on_both_sides(start_method):
    assert output_of(f"""
        import dataclasses, enum
        from feedline.workers.pool import Job
        from feedline.workers.processes import ProcessPool

        class Colour(enum.Enum):
            RED = 1
        @dataclasses.dataclass
        class Point:
            x: int
            def scaled(self): return self.x * SCALE
        class Refused(Exception):
            pass
        def work(item, beacon):
            if item is None:
                raise Refused("no")
            return isinstance(item, Point), Point(2), Colour.RED, item

        SCALE = 1
        pool, job = ProcessPool(1, start_method={start_method!r}), Job(work, "work")
        print(pool.submit(job, Point(1)).result() == (True, Point(2), Colour.RED, Point(1)))
        SCALE = 10
        print(Point(1).scaled())
        class Later:
            pass
        print(type(pool.submit(job, Later()).result()[3]) is Later)
        try:
            pool.submit(job, None).result()
        except Refused as error:
            print(error)
    """) == ["True", "10", "True", "no"]


def test_forked_workers_and_their_replacements_inherit_what_cannot_be_pickled(closing):
    lock = threading.Lock()
    pool = closing(ProcessPool(1, start_method="fork"))
    job = Job(lambda *_: (lock.locked(), os.getpid()), "first")
    _, pid = pool.submit(job, None).result()
    os.kill(pid, signal.SIGKILL)
    assert pool.submit(job, None).result()[1] != pid
    assert pool.submit(Job(lambda *_: lock.locked(), "added later"), None).result() is False


def test_the_initializer_runs_in_replacements_and_its_error_keeps_its_type(closing):
    pool = closing(ProcessPool(1, initializer=lambda *identity: os.environ.update(IDENTITY=str(identity))))
    os.kill(run(pool, os.getpid), signal.SIGKILL)
    assert run(pool, lambda: os.environ["IDENTITY"]) == "(0, 1)"
    with pytest.raises(ZeroDivisionError):
        run(closing(ProcessPool(1, initializer=lambda *_: 1 / 0)), int)


def test_resizing_adds_and_ends_workers(closing, tmp_path):
    def meet():
        (tmp_path / str(os.getpid())).touch()
        until(lambda: len(os.listdir(tmp_path)) == 2)
        return os.getpid()

    pool = closing(ProcessPool(1))
    run(pool, int)
    pool.resize(2)
    pids = [ticket.result() for ticket in [pool.submit(CALL, meet), pool.submit(CALL, meet)]]
    pool.resize(1)
    until(lambda: sum(map(gone, pids)) == 1)
    assert (run(pool, int), pool.restarts) == (0, 0)


def test_native_threads_are_limited_unless_the_user_has_chosen(closing, monkeypatch):
    def settings():
        return os.environ.get("OMP_NUM_THREADS"), os.environ.get("OPENBLAS_NUM_THREADS")

    def blas_threads():
        import threadpoolctl

        return {library["num_threads"] for library in threadpoolctl.threadpool_info()}

    import numpy  # noqa: F401 - loads a BLAS before the fork

    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    assert run(closing(ProcessPool(1)), settings) == ("1", "1")
    assert run(closing(ProcessPool(1, start_method="fork")), blas_threads) == {1}
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert run(closing(ProcessPool(1)), settings) == ("3", None)


def test_drawing_from_a_global_generator_earns_one_warning(closing, recwarn):
    def draw(payload, beacon):
        import numpy

        return numpy.random.rand()

    pool, job = closing(ProcessPool(2)), Job(draw, "map(draw)")
    assert len({ticket.result() for ticket in [pool.submit(job, None) for _ in range(6)]}) == 6
    (warning,) = recwarn
    assert "map(draw) draws from the global generator of numpy.random" in str(warning.message)


def test_close_ends_a_stuck_worker_and_its_children_and_leaves_nothing(tmp_path):
    def stuck():
        child = subprocess.Popen(["sleep", "100"])
        (tmp_path / "part").write_text(f"{os.getpid()} {child.pid}")
        (tmp_path / "part").rename(tmp_path / "pids")
        time.sleep(100)

    gc.collect()
    me = psutil.Process()
    before = me.num_fds(), set(threading.enumerate()), set(me.children())
    pool = ProcessPool(2)
    tickets = [pool.submit(CALL, stuck)]
    until((tmp_path / "pids").exists)
    pool.close()
    pool.close()
    assert (me.num_fds(), set(threading.enumerate()), set(me.children())) == before
    until(lambda: all(gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()))
    for ticket in [*tickets, pool.submit(CALL, int)]:
        with pytest.raises(Cancelled):
            ticket.result()


def test_a_pool_that_is_dropped_ends_its_workers():
    assert until(lambda pid=run(ProcessPool(1), os.getpid): gone(pid))  # noqa: B008


def test_programs_that_a_worker_runs_can_be_terminated(pool):
    def terminate():
        child = subprocess.Popen(["sleep", "100"])
        child.terminate()
        return child.wait()

    assert run(pool, terminate) == -signal.SIGTERM


def test_signals_for_the_trainer_pass_a_worker_by_from_its_first_instant(closing):
    known = set(psutil.Process().children())
    pool = closing(ProcessPool(1))
    ticket = pool.submit(CALL, os.getpid)
    until(lambda: set(psutil.Process().children()) - known)
    (worker,) = set(psutil.Process().children()) - known
    while not ticket.done():
        worker.send_signal(signal.SIGINT)
        worker.send_signal(signal.SIGTERM)
        time.sleep(0.002)
    assert (ticket.result(), pool.restarts) == (worker.pid, 0)


@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_a_worker_stuck_with_the_gil_ends_when_the_trainer_is_killed(start_method):
    with script(f"""
        import ctypes, os
        from feedline.workers.pool import Job
        from feedline.workers.processes import ProcessPool

        def stuck(*_):
            print(os.getpid(), flush=True)
            ctypes.PyDLL(None).sleep(100)
        pool = ProcessPool(1, start_method={start_method!r})
        pool.submit(Job(stuck, "stuck"), None).result()
    """) as trainer:
        worker = int(trainer.stdout.readline())
        trainer.kill()
    assert until(lambda: gone(worker), seconds=10)


def test_workers_outlive_the_thread_that_started_them(closing):
    pool, pids = closing(ProcessPool(1)), []
    starter = threading.Thread(target=lambda: pids.append(run(pool, os.getpid)))
    starter.start()
    starter.join()
    assert [run(pool, os.getpid)] == pids


def test_a_forked_child_gets_workers_of_its_own_and_leaves_its_parents_alone():
    assert output_of("""
        import os, sys, time, warnings
        from feedline.workers.pool import Job
        from feedline.workers.processes import ProcessPool
        from feedline.workers.threads import ThreadPool

        warnings.simplefilter("ignore", DeprecationWarning)
        pool, threads, job = ProcessPool(1), ThreadPool(1), Job(lambda pause, _: time.sleep(pause) or os.getpid(), "")
        worker = pool.submit(job, 0).result()
        threads.submit(job, 0).result()
        if os.fork() == 0:
            print(pool.submit(job, 0).result() != worker, threads.submit(job, 0).result() == os.getpid())
            sys.exit()
        os.wait()
        print(pool.submit(job, 0).result() == worker)
        pool.submit(job, 1000), threads.submit(job, 1000)  # still running when the interpreter exits
    """) == ["True True", "True"]
