"""The Trainer and the Accelerator in one process."""

import json

import pytest

import feedline as fl

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def jobs():
    from tests.huggingface import jobs

    return jobs


@pytest.mark.parametrize(
    ("pipe", "options"),
    [
        ("packed", {"max_steps": 7, "gradient_accumulation_steps": 5}),
        ("sized", {"num_train_epochs": 2, "gradient_accumulation_steps": 6}),
        ("sized", {"num_train_epochs": 2.5, "gradient_accumulation_steps": 23}),
        ("sized", {"num_train_epochs": 3, "gradient_accumulation_steps": 9, "save_strategy": "epoch"}),
    ],
)
def test_every_checkpoint_resumes_to_the_same_weights(jobs, tmp_path, pipe, options):
    whole = jobs.train(tmp_path / "whole", pipe, **options)
    checkpoints = list((tmp_path / "whole").glob("checkpoint-*"))
    assert len(checkpoints) >= 3
    for checkpoint in checkpoints:
        rest = jobs.train(tmp_path / "rest", pipe, str(checkpoint), **options)
        assert (rest["weights"], rest["steps"]) == (whole["weights"], whole["steps"]), checkpoint.name
        assert rest["seen"] == whole["seen"][len(whole["seen"]) - len(rest["seen"]) :]


def test_epochs_are_counted_as_the_trainer_counts_them_also_after_a_resume(jobs, tmp_path):
    import transformers

    class Note(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **objects):
            epochs.append(round(state.epoch * 23))

    epochs, options = [], {"num_train_epochs": 2, "gradient_accumulation_steps": 10, "callbacks": [Note()]}
    jobs.train(tmp_path, "sized", **options)
    jobs.train(tmp_path, "sized", str(tmp_path / "checkpoint-4"), **options)
    assert epochs == [10, 20, 23, 33, 43, 46, 43, 46]


def test_a_second_train_starts_again_and_the_arguments_stay_as_they_were(jobs, tmp_path):
    trainer = jobs.trainer_for(tmp_path, "sized", num_train_epochs=0.2, save_strategy="no")
    trainer.train(), trainer.train()
    assert trainer.model.seen[:5] == trainer.model.seen[5:]
    assert (trainer.args.max_steps, trainer.args.ignore_data_skip) == (-1, False)


def test_an_evaluation_while_training_leaves_the_batches_alone_and_knows_its_last_step(jobs, tmp_path):
    import transformers

    def compute_metrics(result, compute_result):
        calls.append((len(result.label_ids), compute_result))
        return {}

    calls, held_out = [], fl.items(jobs.EXAMPLES[:5]).batch(2)
    changes = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "batch_eval_metrics": True}
    arguments = transformers.TrainingArguments(**jobs.options(tmp_path, **changes))
    trainer = transformers.Trainer(
        jobs.Model(), arguments, jobs.pad, eval_dataset=held_out, compute_metrics=compute_metrics
    )
    jobs.attach(trainer, fl.Loader(jobs.PIPES["sized"]))
    trainer.train()
    assert calls == [(2, False), (2, False), (1, True)] * 2
    assert trainer.model.seen == [batch["input_ids"].tolist() for batch in jobs.PIPES["sized"].header(2)]


def test_a_checkpoint_without_a_fitting_state_is_refused_unless_the_data_may_start_again(jobs, tmp_path):
    whole = jobs.train(tmp_path, "sized", max_steps=2)
    checkpoint = tmp_path / "checkpoint-1"
    with pytest.raises(fl.StateError, match="saved with"):
        jobs.train(tmp_path, "packed", str(checkpoint), max_steps=2)
    (checkpoint / "feedline_state.json").write_text("{")
    with pytest.raises(fl.StateError, match="is damaged"):
        jobs.train(tmp_path, "sized", str(checkpoint), max_steps=2)
    (checkpoint / "feedline_state.json").unlink()
    with pytest.raises(fl.StateError, match="ignore_data_skip=True"):
        jobs.train(tmp_path, "sized", str(checkpoint), max_steps=2)
    with pytest.warns(UserWarning, match="does not resume"):
        assert (
            jobs.train(tmp_path, "sized", str(checkpoint), max_steps=2, ignore_data_skip=True)["seen"]
            == whole["seen"][:1]
        )


def test_what_cannot_work_is_refused(jobs, tmp_path):
    import transformers

    def trainer():
        return transformers.Trainer(jobs.Model(), transformers.TrainingArguments(**jobs.options(tmp_path)))

    pipe = jobs.PIPES["sized"]
    with pytest.raises(TypeError, match=r"fl\.Loader\(pipe\)"):
        jobs.attach(trainer(), pipe)
    with pytest.raises(ValueError, match="1 data-parallel ranks"):
        jobs.attach(trainer(), fl.Loader(pipe, rank=0, world_size=2))
    with pytest.raises(ValueError, match='uneven="pad"'):
        jobs.attach(trainer(), fl.Loader(pipe, uneven="pad"))
    with pytest.raises(ValueError, match="Set max_steps"):
        jobs.train(tmp_path, "packed")
    with pytest.raises(ValueError, match="endless"):
        jobs.trainer_for(tmp_path, "sized").evaluate(pipe.cycle())


def test_the_trainer_over_a_dataset_without_a_length_warns(jobs, tmp_path):
    import transformers

    arguments = transformers.TrainingArguments(**jobs.options(tmp_path, max_steps=1))
    dataset = jobs.as_dataset(fl.items(jobs.EXAMPLES).filter(bool))
    with pytest.warns(UserWarning, match=r"huggingface\.attach"):
        transformers.Trainer(jobs.Model(), arguments, jobs.pad, train_dataset=dataset).train()


def test_reading_one_batch_ahead_hides_neither_the_position_nor_a_batch_before_an_error(jobs, samples):
    accelerator = jobs.accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    pipe = fl.items(["0", "1", "2", "x"]).map(int)
    first, second = (jobs.register(accelerator, fl.Loader(pipe)) for _ in range(2))
    batches = iter(first)
    assert next(batches) == 0
    for state in first.state_dict(), json.loads((samples / "accelerate-v1.json").read_text()):
        second.load_state_dict(state)
        assert next(iter(second)) == 1
    assert [next(batches), next(batches)] == [1, 2]
    with pytest.raises(ValueError, match="'x'"):
        next(batches)


@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step"])
def test_a_checkpoint_from_within_a_step_keeps_that_steps_batches(jobs, tmp_path, event):
    """That is when `enable_jit_checkpoint` saves, after a SIGTERM."""
    import transformers

    def save(self, args, state, control, **objects):
        if state.global_step == 2:
            trainer._save_checkpoint(trainer.model, trial=None)

    options = {"max_steps": 4, "gradient_accumulation_steps": 2, "save_strategy": "no"}
    callback = type("Save", (transformers.TrainerCallback,), {event: save})()
    trainer = jobs.trainer_for(tmp_path, "packed", callbacks=[callback], **options)
    trainer.train()
    assert jobs.train(tmp_path, "packed", True, **options)["seen"] == trainer.model.seen[4:]


def test_a_checkpoint_holds_the_users_own_arguments(jobs, tmp_path):
    jobs.train(tmp_path, "sized", num_train_epochs=0.1)
    saved = jobs.torch.load(tmp_path / "checkpoint-1" / "training_args.bin", weights_only=False)
    assert (saved.max_steps, saved.ignore_data_skip) == (-1, False)


def test_a_trial_of_a_search_sets_the_number_of_epochs(jobs, tmp_path):
    trainer = jobs.trainer_for(tmp_path, "sized", save_strategy="no")
    trainer._hp_search_setup = lambda trial: setattr(trainer.args, "num_train_epochs", 1)
    assert trainer.train().global_step == 23


def test_other_batches_go_on_to_the_end_of_the_same_epochs(jobs, tmp_path):
    import transformers

    rows = jobs.DOCUMENTS.map(lambda ids: {"input_ids": ids[:2]})
    first = jobs.train(tmp_path, "sized", max_steps=10, save_steps=10)
    arguments = transformers.TrainingArguments(**jobs.options(tmp_path, num_train_epochs=2, save_strategy="no"))
    trainer = transformers.Trainer(jobs.Model(), arguments)
    jobs.attach(trainer, fl.Loader(rows.batch(5).collate()), allow_changes=True)
    trainer.train(resume_from_checkpoint=True)
    trained = [row[0] for batch in first["seen"] + trainer.model.seen for row in batch]
    assert sorted(trained[:46]) == sorted(trained[46:]) == list(range(1, 47))


def test_a_length_tells_accelerate_the_last_batch_with_no_reading_ahead(jobs):
    accelerator = jobs.accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    loader = fl.Loader(fl.items("abc"))
    steps = [
        (accelerator.gradient_state.end_of_dataloader, loader.origins()[0].index)
        for _ in jobs.register(accelerator, loader)
    ]
    assert steps == [(False, 0), (False, 1), (True, 2)]


def test_a_dataloaders_sampler_is_told_its_epoch_as_accelerate_tells_it(jobs):
    accelerator = jobs.accelerate.Accelerator(cpu=True)

    def build(kind):
        return kind(range(9), 3, sampler=jobs.torch.utils.data.DistributedSampler(range(9), 1, 0))

    def passes(loader, count):
        return [[batch.tolist() for batch in loader] for _ in range(count)]

    expected = passes(accelerator.prepare(build(jobs.torch.utils.data.DataLoader)), 3)
    first, second = (jobs.register(accelerator, build(jobs.DataLoader)) for _ in range(2))
    assert passes(first, 1) == expected[:1] != expected[1:2]
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert passes(second, 2) == [expected[1][1:], expected[2]]
