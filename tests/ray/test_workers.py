import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import feedline as fl
from feedline.ray import RayWorkers


def on_ray(folder, *scenarios):
    command = [sys.executable, Path(__file__).with_name("cluster.py"), folder / "report.json", *scenarios]
    with subprocess.Popen(command, start_new_session=True) as program:
        try:
            assert program.wait(timeout=280) == 0
        finally:
            if program.returncode is None:
                os.killpg(program.pid, signal.SIGKILL)
    return json.loads((folder / "report.json").read_text())


@pytest.mark.slow
def test_actors_give_the_local_stream_and_state_and_a_lost_one_is_replaced(tmp_path):
    report = on_ray(tmp_path, "same_stream", "lost_actor", "writing")
    assert report["writing"] == {"files": 8, "numbers": list(range(40)), "made here": False}
    assert report["before_init"][1] == "WorkerError" and "ray.init()" in report["before_init"][2]

    streams = report["same_stream"]
    assert len(streams["ray"]) == 30 and streams["writable"]
    assert (streams["ray"], streams["resumed"]) == (streams["local"], streams["local"][7:])

    numbers, _, actors = zip(*report["lost_actor"]["rows"], strict=True)
    assert (numbers, report["lost_actor"]["restarts"]) == (tuple(range(200)), 1)
    assert None not in actors


@pytest.mark.slow
def test_failures_on_actors_are_errors_that_name_the_item(tmp_path):
    failures = on_ray(tmp_path, "failures")["failures"]
    assert failures["raises"][:2] == [17, "ZeroDivisionError"]
    for name, reason in [("kills", "killed its worker 3 times"), ("hangs", "timeout=2 s")]:
        assert failures[name][:2] == [17, "WorkerError"]
        assert re.match(rf"map\(faulty\), on item 17\b.*{reason}", failures[name][2])
    assert failures["hangs with the GIL"][1] == "WorkerError" and "timeout=2 s" in failures["hangs with the GIL"][2]
    assert failures["no room"][1] == "WorkerError" and "no room" in failures["no room"][2]


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_lanes_run_on_a_clusters_nodes_and_outlast_one_that_is_killed(tmp_path):
    report = on_ray(tmp_path, "several_nodes", "lanes_for_all_actors")
    lanes = report["lanes"]
    assert lanes["same"] and lanes["skips"] == [207, 207] and lanes["restarts"] == 1
    assert set(lanes["last"]) == set(lanes["nodes"]) - {lanes["killed"]}
    assert report["lacking"] == [["0x1", "0x2"], ["0x3"]]
    assert report["kills"][:2] == [5, "WorkerError"]
    assert re.match(r"map\(faulty\), on item 5\b.*killed its worker 3 times", report["kills"][2])


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_fewer_lanes_than_actors_run_on_the_cluster_too_within_what_was_asked_for(tmp_path):
    report = on_ray(tmp_path, "several_nodes", "fewer_lanes")
    lane = report["one lane"]
    assert lane["same"] and lane["restarted"] and lane["skips"][0] == lane["skips"][1] > 0
    assert (lane["opened here"], lane["on the host's node"], lane["free CPUs"]) == ([], [False, True, True], 0)
    assert "Slow functions go on to 2 processes" in lane["plan"] and "lanes=2 would use more cores" in lane["plan"]
    assert report["later_file_that_nodes_lack"] == {"same": True, "read here": [False, True]}
    assert report["other_copy_on_nodes"] == {name: ["0x1", "0x2", "0x3"] for name in ("listed", "in a list", "indexed")}
    assert report["hanging_helper"][1] == "WorkerError"
    assert re.match(r"map\(faulty\), on .*timeout=3 s", report["hanging_helper"][2])
    assert report["profiled"] == "map(slowly)"
    assert report["new_weights"][0] == report["new_weights"][1] and len(report["new_weights"][0]) > 50


@pytest.mark.parametrize(
    ("size", "lanes", "hosts", "helpers"),
    [(64, 1, 1, 64), (64, 6, 6, 10), (8, 7, 7, 1), (7, 4, 2, 3), (3, 2, 1, 3), (6, 4, 2, 3), (4, 9, 4, 0)],
)
def test_actors_are_shared_out_evenly_and_few_go_unused(size, lanes, hosts, helpers):
    division = RayWorkers(size)._divide(lanes)
    assert (division.hosts.size, division.helpers_each) == (hosts, helpers)


def test_with_fewer_lanes_the_trainer_reads_for_actors_with_gpus_or_for_maps_that_follow(tmp_path):
    (path := tmp_path / "a.txt").write_text("a\n")
    lines = fl.read_lines(path).map(str.upper)
    assert "With lanes=2 the workers could" in fl.Loader(lines, RayWorkers(2, num_gpus=1)).explain()
    assert "the workers could" in fl.Loader(lines, RayWorkers(2, resources={"TPU": 1})).explain()
    assert "The 5 lanes share 1 worker." in fl.Loader(lines, RayWorkers(8), lanes=5).explain()
    later = lines.map(str, inline=True)
    assert "Each lane runs in a worker" in fl.Loader(later.batch(2).collate(), RayWorkers(2)).explain()
    assert "Workers only call functions" in fl.Loader(later.map(str.lower), RayWorkers(2)).explain()
    assert "Each lane runs in a worker" in fl.Loader(later.map(str.lower), RayWorkers(2), lanes=2).explain()


def test_options_that_would_fight_the_pool_are_refused():
    with pytest.raises(ValueError, match="does not take max_restarts"):
        RayWorkers(2, max_restarts=3)
    with pytest.raises(ValueError, match="size must be 1 or more"):
        RayWorkers(0)
