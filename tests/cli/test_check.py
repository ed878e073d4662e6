from pathlib import Path

import pytest

import feedline as fl


@pytest.fixture
def shards(cli):
    samples = [{"bin": bytes(2000), "cls": n} for n in range(12)]
    return [Path(path) for path in fl.write_shards(samples, "s-{}.tar", max_items=3)]


def test_sound_shards_pass(cli, shards):
    assert cli("check", "s-*.tar") == (0, "4 files, none damaged. 12 records read.\n", "")


def test_each_damaged_or_missing_shard_is_listed(cli, shards):
    shards[0].write_bytes(shards[0].read_bytes()[:5000])
    shards[1].unlink()
    shards[3].write_bytes(b"")
    outcome = cli("check", "s-{0..3}.tar", "--json")
    assert (outcome.status, sorted(outcome.json["damaged"])) == (1, ["s-0.tar", "s-1.tar", "s-3.tar"])
    text = cli("check", "s-{0..3}.tar").out
    assert "DAMAGED s-0.tar\n  s-0.tar ends inside" in text
    assert "4 files, 3 damaged or missing." in text
    assert "skip" not in text


def test_bad_records_are_counted_and_the_first_are_located(cli):
    Path("a.jsonl").write_text("1\n" + "{\n" * 2000 + "2\n")
    (found,) = cli("check", "a.jsonl", "--json").json["files"]
    assert (found["records"], found["error_count"], len(found["errors"])) == (2, 2000, 5)
    assert "line 2" in found["errors"][0]


def test_a_cut_compressed_file_is_damaged(cli):
    (path,) = map(Path, fl.write_shards(range(1000), "a.jsonl.gz"))
    path.write_bytes(path.read_bytes()[:-4])
    assert cli("check", path).status == 1


def test_decoding_finds_a_broken_image_in_a_sound_shard(cli):
    fl.write_shards([{"__key__": "cat", "jpg": b"\xff\xd8 broken"}], "a.tar")
    assert cli("check", "a.tar").status == 0
    outcome = cli("check", "a.tar", "--decode")
    assert outcome.status == 1
    assert "cat" in outcome.out
