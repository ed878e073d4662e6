"""The cases of tokenizing and bucketing."""

import feedline as fl
from tests.testing.cases.basic import Case, numbers


def letters():
    from tokenizers import Tokenizer, models

    return Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, merges=[("a", "b")]))


CASES = {
    "tokenize": Case(
        lambda: fl.items(lambda: iter(["ab", "ba", "", "abb"])).tokenize(letters()),
        [[2], [1, 0], [], [2, 1]],
        lambda arrays: [array.tolist() for array in arrays],
    ),
    "bucket_by": Case(lambda: numbers(7).bucket_by(lambda n: n % 3 == 0, 2), [[1, 2], [0, 3], [4, 5], [6]]),
    "map_each": Case(
        lambda: fl.items(["1", "x", "y", "z", "5", "6"]).batch(2).map_each(int, on_error="skip"), [[1], [5, 6]]
    ),
}
