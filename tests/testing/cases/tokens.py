"""The cases of the readers of token files and tables."""

import feedline as fl
from tests.testing.cases.basic import Case

DOCUMENTS = [[1, 2, 3], [4], [], [5, 6], [7]]


def arrow():
    import pyarrow.feather

    pyarrow.feather.write_feather(pyarrow.table({"n": list(range(5))}), "a.feather", chunksize=2)
    return fl.read_arrow("a.feather")


def mds():
    from tests.io.tokens.references import write_mds

    return fl.read_mds(write_mds("mds", {"n": "int"}, [{"n": n} for n in range(5)], size_limit=260))


CASES = {
    "read_tokens": Case(
        lambda: fl.read_tokens(fl.write_shards(DOCUMENTS, "{}.bin", max_items=3)),
        DOCUMENTS,
        lambda documents: [document.tolist() for document in documents],
    ),
    "read_arrow": Case(arrow, [{"n": n} for n in range(5)]),
    "read_mds": Case(mds, [{"n": n} for n in range(5)]),
}
