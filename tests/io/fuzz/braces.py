"""Brace patterns against bash."""

import subprocess
from unittest.mock import patch

from feedline.io.braces import expand_braces
from tests.io.fuzz.reading import damaged


def _pattern(rng, depth=0):
    pieces = []
    for _ in range(rng.randint(0, 3 - depth)):
        kind = rng.random()
        if kind < 0.4:
            pieces.append(rng.choice(["x", "-", "a.b", "/", "7"]))
        elif kind < 0.7:
            first, last = (str(rng.randint(0, 11)).zfill(rng.choice([1, 1, 2, 3])) for _ in "ab")
            pieces.append(f"{{{first}..{last}{rng.choice(['', '', '..1', '..4'])}}}")
        else:
            pieces.append(f"{{{','.join(_pattern(rng, depth + 1) for _ in range(rng.randint(2, 3)))}}}")
    return "".join(pieces)


# As many names as the real limit allows take more memory than the fuzzer gives a case.
@patch("feedline.io.braces.MAX_NAMES", 200_000)
def braces(rng):
    pattern = f"_{_pattern(rng, rng.randint(0, 1))}"
    try:
        names = expand_braces(pattern)
        if len(names) < 5000:
            # The pattern has no character that bash would do anything else with.
            shell = subprocess.run(["bash", "-c", f"echo {pattern}"], capture_output=True, text=True, check=True)
            assert names == shell.stdout.split(), pattern
        # Shells differ among themselves on braces that do not pair up, so there only the limits are checked.
        assert expand_braces(damaged(pattern, rng, ["{", "}", ",", "..", "9" * 8, "{" * 40, "{a,b}" * 30, "9" * 5000]))
    except ValueError as error:
        assert "more than" in str(error)
