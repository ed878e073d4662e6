"""Two real ranks train, are killed, and resume on two and on one."""

import pytest

from tests.run.lanes.job import launch

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    (folder / "first").mkdir()
    (folder / "second").mkdir()
    return folder


@pytest.fixture(scope="module")
def first(folder):
    statuses, results = launch("tests.huggingface.jobs", "first_job", 2, folder / "first")
    assert statuses == [-9, -9], results.get("crash")
    return results


@pytest.fixture(scope="module")
def second(folder, first):
    statuses, results = launch("tests.huggingface.jobs", "second_job", 2, folder / "second")
    assert statuses == [0, 0], results.get("crash")
    return results


def in_turn(ranks):
    return [batch for step in zip(*(rank["seen"] for rank in ranks), strict=True) for batch in step]


def test_a_job_killed_in_its_second_epoch_ends_with_the_weights_of_an_unbroken_one(first, second):
    import feedline as fl
    from tests.huggingface.jobs import PIPES

    loader = fl.Loader(PIPES["packed"], lanes=2)
    epochs = [[batch["input_ids"].tolist() for batch in loader] for _ in range(4)]
    whole, rest = in_turn(first["packed"]), in_turn(second["packed"])
    assert whole == [batch for epoch in epochs for batch in epoch][: len(whole)]
    assert len(epochs[0]) < len(whole) - len(rest) < len(epochs[0] + epochs[1])
    assert rest == whole[-len(rest) :]
    assert [rank["weights"] for rank in second["packed"]] == [first["packed"][0]["weights"]] * 2


def test_a_checkpoint_of_two_ranks_goes_on_to_the_end_of_its_epochs_on_one(first, folder):
    from tests.huggingface.jobs import train

    alone = train(folder / "alone", "sized", str(folder / "first" / "sized" / "checkpoint-15"), num_train_epochs=2)
    assert (first["sized"][0]["steps"], alone["steps"]) == (24, 15 + 18)
    assert alone["seen"] == in_turn(first["sized"])[30:]


@pytest.mark.parametrize("kind", ["loader", "unknown length", "own lanes", "dataset", "one batch"])
def test_predict_and_evaluate_count_each_example_once(first, kind):
    for rank in first["evaluated"]:
        labels, count, loss = rank[kind]
        assert (sorted(labels) if kind == "own lanes" else labels) == list(range(203))
        assert (count, loss) == (203, pytest.approx(101))


def test_trl_resumes_exactly_and_evaluates_alike_on_one_rank(first, second, folder):
    from tests.huggingface.jobs import fine_tune

    assert second["tuned"] == first["tuned"]
    alone = fine_tune(folder / "alone", str(folder / "first" / "tuned" / "checkpoint-8"))
    assert alone["weights"] == first["tuned"][0]["weights"]
    assert alone["loss"] == pytest.approx(first["tuned"][0]["loss"])


@pytest.mark.parametrize("kind", ["Loader", "DataLoader"])
def test_accelerate_resumes_exactly_and_ends_an_accumulation_with_each_epoch(first, second, kind):
    for whole, rest in zip(first[kind], second[kind], strict=True):
        assert rest["seen"] == whole["seen"][whole["saved"] :] != []
        assert rest["weights"] == whole["weights"]
        assert whole["ends"] == [True, True]


def test_the_processes_deal_out_a_dataloaders_samples(first):
    assert {row[0] for batch in in_turn(first["DataLoader"])[:22] for row in batch} == set(range(43))


def test_gather_for_metrics_leaves_padding_out(first):
    for padded, dealt in first["gathered"]:
        assert (sorted(padded), dealt) == ([n for n in range(23) if n not in (12, 18)], list(range(23)))


def test_as_dataset_warns_under_accelerate_on_several_processes(first):
    assert any("feedline.huggingface.register" in message for message in first["warnings"][0])
