import re
import sys
import xml.etree.ElementTree as ElementTree

import pytest

import feedline as fl


def decode(n):
    return n


def stream():
    yield from range(10)


def rows(text):
    """The table as dicts by column. A cell belongs to the heading that it overlaps."""
    head, *lines = text.partition("\n\n")[0].splitlines()
    cell = re.compile(r"\S+(?: \S+)*")
    return [
        {
            name[0]: next((c[0] for c in cell.finditer(line) if c.start() < name.end() and name.start() < c.end()), "")
            for name in cell.finditer(head)
        }
        for line in lines
    ]


def column(pipeline, name):
    return {row["stage"]: row[name] for row in rows(pipeline.explain())}


def test_each_stage_has_the_line_that_made_it_and_its_length(capsys):
    line = sys._getframe().f_lineno
    pipe = fl.items(range(2000))
    pipe = pipe.shuffle().header(1500)
    pipe = pipe.batch(100)
    text = pipe.explain()
    assert capsys.readouterr().out == text + "\n"
    assert [(row["stage"], row["made at"], row["length"]) for row in rows(text)] == [
        ("items(range)", f"test_explain.py:{line + 1}", "2,000"),
        ("shuffle()", f"test_explain.py:{line + 2}", "2,000"),
        ("header(1500)", f"test_explain.py:{line + 2}", "1,500"),
        ("batch(100)", f"test_explain.py:{line + 3}", "15"),
    ]


def test_a_repl_does_not_show_the_plan_a_second_time(capsys):
    exec(compile("fl.items('ab').explain()", "<stdin>", "single"))
    assert capsys.readouterr().out.count("items(str)") == 1


def test_explaining_reads_nothing():
    source = iter([1, 2])
    pipe = fl.items(source).map(decode)
    pipe.explain()
    pipe._repr_html_()
    assert list(pipe) == [1, 2]


def test_like_stages_on_one_line_are_told_apart():
    pipe = fl.items(range(9)).map(decode, inline=True).map(decode).threadpool_map(decode, max_workers=3).prefetch(2)
    assert [row["runs on"] for row in rows(fl.Loader(pipe, workers=2, prefetch=0).explain())] == [
        "prefetch thread",
        "prefetch thread",
        "2 processes",
        "3 threads",
        "caller",
    ]


def test_a_call_that_builds_several_stages_is_one_row():
    pipe = fl.items(range(9)).map(decode, on_error="skip").flatmap(range)
    assert list(column(pipe, "length").items()) == [
        ("items(range)", "9"),
        ("map(decode)", "unknown"),
        ("flatmap(range)", "unknown"),
    ]


def test_buffers_are_totalled_over_the_lanes_of_this_rank():
    pipe = fl.items(range(99)).shuffle(buffer_size=1000).prefetch(fl.BufferSpec(4, 2**20)).shuffle(buffer_size=None)
    found = rows(fl.Loader(pipe, rank=1, world_size=2, lanes=6, uneven="keep").explain())
    assert [row["buffer"] for row in found[1:4]] == [
        "1,000 x 3 lanes = 3,000",
        "4 or 1 MiB x 3 lanes = 12 or 3 MiB",
        "no limit",
    ]


def test_a_rank_sees_its_own_lengths_and_the_last_is_that_of_the_loader():
    loader = fl.Loader(fl.items(range(101)).batch(10), rank=0, world_size=2, prefetch=2)
    assert column(loader, "length") == {
        "items(range)": "51 of 101",
        "batch(10)": "6 of 11",
        "lanes(2)": "6",
        "prefetch()": "6",
        'uneven="drop"': str(len(loader)),
    }


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: fl.items(range(9)).shuffle().batch(2), ["by index", "SPLIT by index", "own part"]),
        (lambda: fl.items(stream).map(decode), ["SPLIT after", "own part"]),
        (lambda: fl.items(stream).apply(iter).map(decode), ["all data", "SPLIT after", "own part"]),
        (lambda: fl.items(stream).batch(2).sharding_filter(), ["all data", "SPLIT after", "own part"]),
        (lambda: fl.read_lines(__file__).map(decode), ["all data", "SPLIT by file", "own part"]),
        (lambda: fl.items(stream).map(decode).fullsync(), ["SPLIT after", "own part", "own part"]),
    ],
)
def test_it_shows_where_lanes_split(build, expected):
    found = rows(fl.Loader(build(), lanes=2, uneven="keep").explain())
    assert [row["lanes"] for row in found[:-1]] == expected


def test_stages_that_must_read_again_from_the_start_are_pointed_out():
    text = fl.items(stream).shuffle(buffer_size=3).shuffle(buffer_size=4, checkpoint="items").apply(iter).explain()
    assert [row["resumes"] for row in rows(text)] == [
        "RE-READS from the start",
        "refills its buffer",
        "stores its buffer",
        "RE-READS from the start",
    ]
    assert re.findall(r"^(\S+) at \S+ may have to re-read", text, re.MULTILINE) == ["items(stream)", "apply(iter)"]
    assert "re-read" not in fl.read_lines(__file__).shuffle(buffer_size=3).explain().lower()


def boxes(pipe):
    picture = ElementTree.fromstring(pipe._repr_html_())
    return [(box.find("{*}text").text, box.get("transform")) for box in picture.iterfind("{*}g")]


def test_the_graph_keeps_names_as_text():
    def hostile(n):
        return n

    hostile.__name__ = "</text><script>&\x00"
    assert [label for label, _ in boxes(fl.items("a").map(hostile))] == ["items(str)", r"map(</text><script>&\x00)"]


def test_drawing_does_not_add_up_a_len_fn():
    asked = []
    assert len(boxes(fl.items([1, 2]).flatmap(range, len_fn=asked.append))) == 2
    assert asked == []


def test_a_cache_block_is_drawn_before_it_is_closed_too():
    assert [label for label, _ in boxes(fl.items("a").on_disk_cache(str))] == ["items(str)", "on_disk_cache(str)"]


def test_it_says_when_more_lanes_would_use_more_workers():
    pipe = fl.items(range(100)).shuffle(buffer_size=5).map(lambda n: [n]).pack(4)
    one, four = (fl.Loader(pipe, workers=4, lanes=lanes).explain() for lanes in (1, 4))
    assert "Each lane runs in a worker, up to and including pack(4)." in four
    assert "lanes=4" in one
    assert "lanes=4" not in four


def test_it_says_why_workers_run_no_lanes(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\n")
    lines = fl.read_lines(tmp_path).batch(2)
    assert "Each lane runs in a worker, up to and including batch(2)" in fl.Loader(lines, workers=2, lanes=2).explain()
    assert "would cost this process as much as making them" in fl.Loader(lines, workers=2).explain()
    own = fl.items(lambda: iter("ab")).map(print).shuffle(4)
    assert "since items(<lambda>) has to stay in this process" in fl.Loader(own, workers=2).explain()
    assert "orker" not in fl.Loader(own).explain()


def test_only_a_pack_that_fits_whole_sequences_has_a_buffer():
    pipe = fl.items([[1]]).pack(4).map(lambda row: row["tokens"]).pack(8, split=False, buffer_size=5)
    assert [row.get("buffer", "") for row in rows(fl.Loader(pipe).explain())] == ["", "", "", "5"]
