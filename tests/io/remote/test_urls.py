import pytest

from feedline.io.remote import identity, is_url, redact


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("data/a?b=c.tar", "data/a?b=c.tar"),
        ("https://u:p@host:8080/a?token=x#f", "https://host:8080/a"),
        ("https://token@host/a", "https://host/a"),
        ("https://u:p@ss@host/a@b", "https://host/a@b"),
        ("http://host:8080/a@b", "http://host:8080/a@b"),
        ("http://[::1]:8080/a@b", "http://[::1]:8080/a@b"),
        ("s3://key:se/cr+et@bucket/a", "s3://bucket/a"),
        ("s3://bucket/part-?.tar", "s3://bucket/part-?.tar"),
        ("az://box/a?sv=1&sig=x", "az://box/a"),
        ("hf://datasets/org/name@v1/a", "hf://datasets/org/name@v1/a"),
        ("zip://a.txt::https://u:p@host/b.zip?sig=x", "zip://a.txt::https://host/b.zip"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert redact(url) == shown


@pytest.mark.parametrize(
    ("query", "kept"),
    [
        ("?X-Amz-Credential=a&X-Amz-Signature=b&versionId=3", "?versionId=3"),
        ("?X-Goog-Date=1&X-Goog-Signature=b", ""),
        ("?AWSAccessKeyId=a&Expires=1&Signature=b", ""),
        ("?Policy=a&Signature=b&Key-Pair-Id=c", ""),
        ("?sv=1&se=2&sp=r&sig=b&snapshot=4", "?snapshot=4"),
        ("?token=a&sig=b", "?token=a&sig=b"),
    ],
)
def test_identity_ignores_a_signature_but_nothing_that_may_name_the_object(query, kept):
    assert identity(f"https://u:p@host/a{query}") == f"https://host/a{kept}"


def test_a_path_that_holds_a_url_is_no_url():
    assert [is_url(path) for path in ("cache/http://host/a", "C://a", "simplecache::s3://a/b")] == [False, False, True]
