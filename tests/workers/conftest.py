import pytest

from feedline.workers.processes import ProcessPool


@pytest.fixture(scope="module")
def pool():
    """Two processes that a module's tests share."""
    pool = ProcessPool(2)
    yield pool
    pool.close()


@pytest.fixture
def closing():
    """Closes whatever is passed through it when the test ends."""
    opened = []
    yield lambda thing: opened.append(thing) or thing
    for thing in opened:
        thing.close()
