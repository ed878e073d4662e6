import subprocess
import sys

import pytest

from tests.workers.probes import output_of

PROGRAM = """
import av, feedline as fl
av.VideoFrame(640, 480, "yuv420p").to_ndarray(format="rgb24")
with fl.Loader(fl.items(range(3)).map(lambda n: -n), workers=1, start_method="fork") as loader:
    assert list(loader) == [0, -1, -2]
"""


def test_a_worker_is_forked_after_the_main_thread_has_converted_a_video_frame():
    pytest.importorskip("av")
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=60)


HANGING_FORKS = """
import os, time
import feedline as fl
from feedline.workers import handle

handle._FORK_SECONDS, forks = 1.0, []
os.register_at_fork(before=lambda: forks.append(1), after_in_child=lambda: len(forks) <= {hanging} and time.sleep(600))
try:
    with fl.Loader(fl.items(range(3)).map(lambda n: -n), workers=1, start_method="fork") as loader:
        print(list(loader))
except fl.WorkerError as error:
    print(error)
"""


@pytest.mark.parametrize(("hanging", "outcome"), [(1, "[0, -1, -2]"), (99, "it hung after the fork")])
def test_a_worker_that_hangs_in_the_fork_is_replaced_and_in_the_end_an_error(hanging, outcome):
    assert outcome in output_of(HANGING_FORKS.format(hanging=hanging))[0]
