"""Real fits of Lightning's Trainer, on two processes and on one."""

import json
import logging
import os
import warnings

import pytest
import torch

import feedline as fl
from feedline.torch import LightningLoader
from tests.run.lanes.job import launch

pytestmark = pytest.mark.slow

ROWS = fl.items(range(17)).shuffle()
PIPES = {
    "sized": ROWS.batch(2).collate(to="torch"),
    "unsized": ROWS.filter(lambda n: n != 3).batch(2).collate(to="torch"),
}
VALIDATION = fl.items(range(5)).filter(lambda n: True)


def fit(folder, pipe, devices, resume=None, place=None, **options):
    """Train for three epochs, saving after each batch and each epoch. Return the batches and the validated rows."""
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    trained, validated = [], []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-3)

        def train_dataloader(self):
            loader = fl.Loader(PIPES.get(pipe, pipe), **(place or {"lanes": None if resume else 2}))
            return LightningLoader(loader, self.trainer, allow_changes=pipe not in PIPES)

        def val_dataloader(self):
            return fl.Loader(VALIDATION, uneven="pad")

        def training_step(self, batch):
            trained.append(batch.tolist())
            return self.layer(batch.float()[:, None]).mean()

        def validation_step(self, pair):
            row, is_padding = pair
            validated.extend([] if is_padding else [row])

    saving = [
        ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1),
        ModelCheckpoint(folder, "{epoch}", save_top_k=-1, every_n_epochs=1),
    ]
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        max_epochs=3,
        callbacks=[] if resume else saving,
        enable_checkpointing=not resume,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        default_root_dir=folder,
        **options,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer.fit(Model(), ckpt_path=resume and folder / f"{resume}.ckpt")
    return trained, validated


def epochs_of(pipe):
    loader = fl.Loader(PIPES[pipe], lanes=2)
    return [[batch.tolist() for batch in loader] for _ in range(3)]


CUTS = {"step=1": 2, "step=3": 6, "step=4": 8, "epoch=0": 8, "step=6": 12}
"""Each checkpoint of two ranks, and the batches before it. An epoch has four steps."""


def on_two_ranks(rank, record, folder):
    # Lightning then takes the processes as launched already.
    os.environ |= {"LOCAL_RANK": str(rank), "MASTER_ADDR": "127.0.0.1"}
    for pipe in PIPES:
        record(pipe, fit(folder / pipe, pipe, 2))
        for cut in CUTS:
            record(f"{pipe} {cut}", fit(folder / pipe, pipe, 2, cut))
    record("grown", fit(folder / "one", "sized", 2, "step=4"))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    fit(folder / "one", "sized", 1)
    statuses, results = launch(__name__, "on_two_ranks", 2, folder)
    assert statuses == [0, 0], results.get("crash")
    return results | {"folder": folder}


def trained(ranks):
    return [batch for step in zip(*(batches for batches, _ in ranks), strict=True) for batch in step]


def flat(epochs):
    return [batch for epoch in epochs for batch in epoch]


@pytest.mark.parametrize("pipe", PIPES)
def test_two_processes_train_on_the_global_order_and_validate_each_row_once(job, pipe):
    assert trained(job[pipe]) == flat(epochs_of(pipe))
    assert [rows for _, rows in job[pipe]] == [[0, 2, 4] * 3, [1, 3] * 3]


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("pipe", PIPES)
def test_both_processes_resume_after_the_last_trained_batch(job, pipe, cut):
    assert trained(job[f"{pipe} {cut}"]) == flat(epochs_of(pipe))[CUTS[cut] :]


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("pipe", PIPES)
def test_a_checkpoint_of_two_processes_resumes_on_one(job, pipe, cut):
    assert fit(job["folder"] / pipe, pipe, 1, cut)[0] == flat(epochs_of(pipe))[CUTS[cut] :]


@pytest.mark.filterwarnings("ignore:uneven")
@pytest.mark.parametrize(("lanes", "world_size"), [(1, 2), (1, 5), (4, 1), (4, 3)])
def test_any_world_size_trains_on_all_that_its_loader_gives_without_being_told_the_lanes(tmp_path, lanes, world_size):
    """One process plays the last rank. With a length, the ranks need not meet."""
    fit(tmp_path, "sized", 1, place={"lanes": lanes})
    place = {"rank": world_size - 1, "world_size": world_size}
    for step in (1, 2, 7, len(fl.Loader(PIPES["sized"], lanes=lanes))):
        saved, plain = fl.Loader(PIPES["sized"], lanes=lanes), fl.Loader(PIPES["sized"], **place)
        saved.advance(step)
        plain.load_state_dict(saved.state_dict())
        expected = [batch.tolist() for _ in range(3) for batch in plain]
        assert fit(tmp_path, "sized", 1, f"step={step}", place)[0] == expected, step


@pytest.mark.parametrize("size", [1, 5])
def test_another_batch_size_loses_no_row_in_its_own_epoch_or_a_later_one(tmp_path, size):
    first, _ = fit(tmp_path, "sized", 1, place={"lanes": 1})
    rest, _ = fit(tmp_path, ROWS.batch(size).collate(to="torch"), 1, "step=6")
    assert flat(first[:6] + rest) == flat(first)


def test_a_checkpoint_of_one_process_resumes_on_two(job):
    assert trained(job["grown"]) == flat(epochs_of("sized"))[4:]


@pytest.mark.parametrize("options", [{"limit_train_batches": 3}, {"reload_dataloaders_every_n_epochs": 1}], ids=str)
@pytest.mark.parametrize("pipe", PIPES)
def test_epochs_that_lightning_cuts_short_or_reloads_resume_too(tmp_path, pipe, options):
    epochs = [epoch[: options.get("limit_train_batches")] for epoch in epochs_of(pipe)]
    assert fit(tmp_path, pipe, 1, **options)[0] == flat(epochs)
    assert fit(tmp_path, pipe, 1, "epoch=0", **options)[0] == flat(epochs[1:])
    assert fit(tmp_path, pipe, 1, "step=2", **options)[0] == flat(epochs)[2:]


def test_a_stored_state_still_loads_and_another_version_or_a_missing_key_is_refused(samples):
    import lightning

    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    loader = LightningLoader(fl.Loader(PIPES["sized"], lanes=2), trainer)
    state = json.loads((samples / "torch-lightning-v1.json").read_text())
    with pytest.raises(fl.StateError, match="format version 2"):
        loader.load_state_dict(state | {"feedline.lightning": 2})
    for key in state:
        with pytest.raises(fl.StateError):
            loader.load_state_dict({name: value for name, value in state.items() if name != key})
    loader.load_state_dict(state)
    assert [batch.tolist() for batch in loader] == epochs_of("sized")[0][3:]
