import asyncio
import json
import os
import time
from collections import defaultdict
from html.parser import HTMLParser
from itertools import pairwise

import pytest

import feedline as fl

HOSTILE = '</title><script>alert("x")</script><img src=x>&amp;'


def decode(n):
    time.sleep(0.004)
    return n


def hostile(n):
    time.sleep(0.008)
    return n


hostile.__name__ = HOSTILE


async def fetch(n):
    await asyncio.sleep(0.01)
    return n


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    (folder / "<b>.txt").write_text("line\n" * 20)
    pipe = fl.read_lines(folder).async_map(fetch).shuffle(buffer_size=4).map(decode).map(lambda n: hostile(n))
    return fl.profile(fl.Loader(pipe.threadpool_map(hostile, max_workers=1), workers=1), items=100)


@pytest.fixture(scope="module")
def events(report, tmp_path_factory):
    path = tmp_path_factory.mktemp("out") / "new" / "trace.json"
    report.save_trace(path)
    return json.loads(path.read_text())["traceEvents"]


def test_the_trace_has_each_call_in_the_process_that_made_it(events, report):
    calls = [event for event in events if event["name"] == "map(decode)" and event["pid"] != os.getpid()]
    assert len(calls) == 20
    assert all(
        event["ph"] == "X" and event["dur"] >= 4000 and 0 <= event["ts"] <= report.seconds * 1e6 for event in calls
    )
    assert (
        max(
            event["args"]["held"]
            for event in events
            if event["name"].endswith("shuffle(buffer_size=4)") and event["ph"] == "C"
        )
        >= 3
    )


def test_spans_on_one_track_never_overlap_and_each_track_is_named(events):
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    assert set(tracks) == {event["tid"] for event in events if event["name"] == "thread_name"}
    assert all(end <= start + 1 for spans in tracks.values() for (_, end), (start, _) in pairwise(sorted(spans)))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_stands_alone_and_keeps_names_and_paths_as_text(report, tmp_path):
    report.save_html(tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    page = Page(text)
    assert {f"threadpool_map({HOSTILE})", "files(<b>.txt)", "worker 1 (pool 2)"} <= set(page.texts)
    assert {"svg", "path", "table"} <= page.tags
    assert not page.tags & {"script", "img", "b", "link"}
    assert not page.attributes & {"src", "href"}
    assert "url(" not in text


def test_a_long_profile_keeps_its_totals_and_cuts_the_timeline(monkeypatch, tmp_path):
    monkeypatch.setattr("feedline.insight.measuring.recording.MOST_SPANS", 100)
    report = fl.profile(fl.items(range(1000)).map(abs))
    report.save_trace(tmp_path / "trace.json")
    report.save_html(tmp_path / "page.html")
    assert report.stages[1].items_out == 1000
    assert sum(event["ph"] == "X" for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]) == 100
    assert "It shows the first" in (tmp_path / "page.html").read_text()
