import threading

import pytest

from feedline.io.remote import NetworkError, list_remote, list_remote_many

NAMES = ["b.tar", "a.tar", "a c.txt", ".hidden", "x/c.tar", "x/y/d.tar", "z/e.txt"]
MATCHES = {
    "a.tar": ["a.tar"],
    "*.tar": ["a.tar", "b.tar"],
    "[bc].tar": ["b.tar"],
    "*/*": ["x/c.tar", "z/e.txt"],
    "**/*.tar": ["a.tar", "b.tar", "x/c.tar", "x/y/d.tar"],
    "x": ["x/c.tar", "x/y/d.tar"],
    "": ["a c.txt", "a.tar", "b.tar", "x/c.tar", "x/y/d.tar", "z/e.txt"],
    ".*": [".hidden"],
    "*.zip": [],
    "none/*": [],
}


@pytest.mark.parametrize("kind", ["http", "s3"])
def test_files_folders_and_globs_give_sorted_urls_and_sizes(request, kind):
    if kind == "http":
        server = request.getfixturevalue("server")
        root, options, put = f"{server.url}/tree/", None, lambda name, content: server.put(f"/{name}", content)
    else:
        root, (options, put) = "s3://data/tree/", request.getfixturevalue("bucket")
    urls = {name: put(f"tree/{name}", name.encode()) for name in NAMES}
    listed = list_remote_many([root + pattern for pattern in MATCHES], options)
    assert listed == [[(urls[name], len(name)) for name in names] for names in MATCHES.values()]
    with pytest.raises(NetworkError, match=r"Could not find .*/tree/missing") as caught:
        list_remote(root + "missing", options)
    assert caught.value.status == 404


def test_many_urls_are_looked_up_together(server):
    urls = [server.put(f"/{n}", bytes(n)) for n in range(1, 33)]
    together = threading.Barrier(8, timeout=30)
    server.on_request = lambda request: together.wait()
    assert list_remote_many(urls, {"retries": 0}) == [[(url, n)] for n, url in enumerate(urls, 1)]


@pytest.mark.parametrize("status", [200, 403, 405])
def test_a_server_whose_head_tells_nothing_still_gives_sizes(server, status):
    server.head_status = status
    urls = [server.put("/a", b"abc"), server.put("/b", b"") + "?Expires=1&Signature=x"]
    assert list_remote_many(urls) == [[(urls[0], 3)], [(urls[1], 0)]]


def test_a_subfolder_that_fails_is_never_left_out(server):
    urls = [server.put("/t/a/1", b"1"), server.put("/t/b/2", b"2")]
    server.faults["/t/b/"].extend([500, 403, 500])
    with pytest.raises(NetworkError, match=r"Could not list .*/t/b/: the server answered 403"):
        list_remote(f"{server.url}/t/")
    assert [url for url, _ in list_remote(f"{server.url}/t/")] == urls
