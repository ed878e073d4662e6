"""Two real JAX processes train, are killed, and resume through Orbax on two and on one."""

import json
import os
import socket
import subprocess
import sys

import pytest

import feedline as fl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def launch(job, processes, folder):
    """Each process's exit status, and what each has recorded, by name."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    command = [sys.executable, "-m", "tests.jax.job", job, folder, str(port)]
    children = [
        subprocess.Popen(
            [*command, str(process), str(processes)], env=environment | {"JAX_PLATFORMS": "cpu"}, stdout=subprocess.PIPE
        )
        for process in range(processes)
    ]
    results = {}
    try:
        for child in children:
            for line in child.communicate(timeout=300)[0].splitlines():
                if line.startswith(b'["'):
                    name, value = json.loads(line)
                    results.setdefault(name, []).append(value)
    finally:
        for child in children:
            child.kill()
    return [child.returncode for child in children], results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("jax")


@pytest.fixture(scope="module")
def first(folder):
    statuses, results = launch("first", 2, folder)
    assert -9 in statuses and "failure" in results
    return results


def test_global_batches_hold_the_global_order_and_all_processes_end_an_epoch_together(first):
    pipe = fl.items(range(60)).filter(lambda n: n % 2 or n < 44).shuffle(5).batch(4, drop_last=True)
    loader = fl.Loader(pipe, lanes=2)
    order = [n for _ in range(3) for batch in loader for n in batch]
    assert first["whole"][0] == first["whole"][1]
    assert [n for batch in first["whole"][0]["seen"] for n in batch] == order[: 13 * 8]


def test_a_killed_job_ends_with_the_weights_of_an_unbroken_one_and_never_imports_torch(first, folder):
    statuses, second = launch("second", 2, folder)
    whole = first["whole"][0]
    assert (statuses, second["torch"]) == ([0, 0], [False, False])
    assert second["rest"] == [{"seen": whole["seen"][7:], "weights": whole["weights"]}] * 2


def test_one_process_goes_on_in_the_order_of_two(first, folder):
    _, alone = launch("second", 1, folder)
    halves = [batch[at : at + 4] for batch in first["whole"][0]["seen"][7:] for at in (0, 4)]
    assert alone["rest"][0]["seen"] == halves[:6]


def test_padding_is_flagged_row_by_row(first):
    assert [sorted(rows) for rows in first["real"]] == [list(range(1, 11))] * 2


def test_processes_that_hold_the_same_rows_read_the_same_batches(first):
    assert first["peers"] == [[[[0, 1], [2, 3]], [[4, 5], [6, 7]]]] * 2


def test_a_batch_of_another_shape_is_an_error(first):
    assert ["drop_last=True" in message for message in first["short batch"]] == [True, True]


def test_one_processs_error_reaches_the_other(first):
    assert first["failure"] == ["FeedlineError", "ZeroDivisionError"]


def test_a_plain_loader_warns(first):
    assert all("feedline.jax.Loader" in messages[0] for messages in first["warnings"])
