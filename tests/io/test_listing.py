import os
from pathlib import Path

import pytest

import feedline as fl
from feedline.io.braces import expand_braces
from feedline.testing import check_pipe


@pytest.fixture
def folder(put, tmp_path, monkeypatch):
    for name in ("b.txt", "a.txt", "sub/c.txt", "9.bin", "10.bin", ".hidden", "_SUCCESS", "odd[1]{a,b}.dat"):
        put(f"data/{name}", name)
    monkeypatch.chdir(tmp_path / "data")


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("*.txt", ["a.txt", "b.txt"]),
        ("**/*.txt", ["a.txt", "b.txt", "sub/c.txt"]),
        ("sub", ["sub/c.txt"]),
        (Path("b.txt"), ["b.txt"]),
        ("{9..10}.bin", ["9.bin", "10.bin"]),
        ("{sub/,}*.txt", ["sub/c.txt", "a.txt", "b.txt"]),
        (["b.txt", "a.txt", "b.txt"], ["b.txt", "a.txt", "b.txt"]),
        (["b.*", "*.txt"], ["b.txt", "a.txt"]),
        ({"b.txt", "a.txt", "9.bin"}, ["9.bin", "a.txt", "b.txt"]),
        ("odd[1]{a,b}.dat", ["odd[1]{a,b}.dat"]),
    ],
)
def test_patterns_name_their_files_in_a_fixed_order(folder, patterns, expected):
    assert list(fl.files(patterns)) == expected


def test_a_folder_leaves_out_hidden_files_and_markers(folder):
    expected = ["10.bin", "9.bin", "a.txt", "b.txt", "odd[1]{a,b}.dat", "sub/c.txt"]
    assert list(fl.files(".")) == [f"./{name}" for name in expected]


@pytest.mark.parametrize("patterns", ["*.tar", "c.txt", "{9..11}.bin", ["a.txt", "*.TXT"], []])
def test_a_pattern_that_matches_nothing_is_an_error(folder, patterns):
    with pytest.raises(FileNotFoundError, match="Check the"):
        fl.read_lines(patterns)


def test_a_link_that_leads_nowhere_is_an_error_and_a_loop_is_not(folder):
    os.symlink("..", "sub/up")
    assert len(fl.files(".")) == 6
    os.symlink("gone", "d.txt")
    with pytest.raises(FileNotFoundError, match=r"d\.txt"):
        fl.files("*.txt")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("{098..100}", ["098", "099", "100"]),
        ("{3..1}", ["3", "2", "1"]),
        ("{0..8..4}", ["0", "4", "8"]),
        ("{a,b{1..2}}x", ["ax", "b1x", "b2x"]),
        ("{kept}{a,b}{", ["{kept}a{", "{kept}b{"]),
    ],
)
def test_braces_expand_as_in_a_shell(pattern, expected):
    assert expand_braces(pattern) == expected


def test_an_absurd_range_is_refused_at_once():
    with pytest.raises(ValueError, match="more than 10,000,000"):
        fl.files("{0..99999999999999999999999}.tar")


def test_files_is_indexed(folder):
    pipe = fl.files("**/*.txt").shuffle()
    assert sorted(check_pipe(pipe, workers=0, lanes=2)) == ["a.txt", "b.txt", "sub/c.txt"]
    assert len(pipe) == 3


def test_overlapping_patterns_repeat_no_file_however_they_spell_its_folder(put, tmp_path, monkeypatch):
    put("data/a.txt", "a")
    monkeypatch.chdir(tmp_path)
    assert list(fl.files(["data/*.txt", "./data", tmp_path])) == ["data/a.txt"]


@pytest.mark.parametrize("folder", ["run[1]", "run{1,2}", "run?"])
@pytest.mark.parametrize("pattern", ["*.txt", "{a,b}.txt", "[ab].txt"])
def test_a_folder_that_exists_is_no_pattern(put, tmp_path, folder, pattern):
    put("run1/a.txt", "")
    assert list(fl.files([put(f"{folder}/a.txt", ""), put(f"{folder}/b.txt", "")])) == list(
        fl.files(tmp_path / folder / pattern)
    )


def test_brackets_that_match_nothing_are_explained(put, tmp_path):
    path = put("a[1]-0.txt", "")
    with pytest.raises(FileNotFoundError, match=r"write \[\[\] for a bracket"):
        fl.files(tmp_path / "a[1]-*.txt")
    assert list(fl.files(tmp_path / "a[[]1]-*.txt")) == [path]


@pytest.mark.parametrize(
    "pattern",
    ["{a,b}" * 40, "{a," * 3000 + "}" * 3000, "{" * 10**5, "{{1..9999999},{1..9999999}}", "{1..999999}" + "x" * 2000],
    ids=["many", "nested", "unclosed", "alternatives", "long"],
)
def test_a_pattern_past_a_limit_is_refused_before_it_is_expanded(pattern):
    with pytest.raises(ValueError, match="more than"):
        fl.files(pattern)
