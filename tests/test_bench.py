import itertools

import pytest

from bench import harness
from bench.harness import Bench, Race, stopwatch


def test_sides_alternate_after_a_round_that_does_not_count():
    calls = []
    race = Bench().race({name: lambda name=name: calls.append(name) or 1 for name in "ab"}, rounds=3)
    assert "".join(calls) == "baabbaab"
    assert [len(rates) for rates in race.rates.values()] == [3, 3]


def test_sides_that_do_unequal_work_are_refused():
    with pytest.raises(ValueError, match="unequal work"):
        Bench().race({"a": lambda: (10, "sum"), "b": lambda: (10, "other sum")})


def test_a_stopwatch_times_only_its_block(monkeypatch):
    def side():
        with stopwatch():
            return 6

    monkeypatch.setattr(harness.time, "perf_counter", itertools.count().__next__)
    assert Bench().race({"a": side}, rounds=1).rates == {"a": [6.0]}


def test_a_target_is_judged_on_the_median_of_the_ratios_within_rounds(capsys):
    race = Race(Bench(), {"a": [2, 30, 400], "b": [1, 10, 10]})
    assert race.rate("a", "b", at_least=3) == 3
    race.time("a", "b", at_most=0.25)
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "rate of a over b 3 x (2 to 40) target >= 3: met",
        "time of a over b 0.333 x (0.025 to 0.5) target <= 0.25: MISSED",
    ]
