from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def samples():
    """The folder of files that earlier releases wrote, and that every later one must open."""
    return Path(__file__).parent / "samples"


@pytest.fixture
def simulated_time(monkeypatch):
    from tests import clock

    clock.install(monkeypatch)
