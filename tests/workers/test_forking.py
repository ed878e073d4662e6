import subprocess
import sys

import pytest

PROGRAM = """
import av, feedline as fl
av.VideoFrame(640, 480, "yuv420p").to_ndarray(format="rgb24")
with fl.Loader(fl.items(range(3)).map(lambda n: -n), workers=1, start_method="fork") as loader:
    assert list(loader) == [0, -1, -2]
"""


def test_a_worker_is_forked_after_the_main_thread_has_converted_a_video_frame():
    pytest.importorskip("av")
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=60)
