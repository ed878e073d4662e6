"""Training jobs with the real Trainer, SFTTrainer and Accelerator. They run alone, or on each rank of `launch`."""

import os
import signal
import warnings

import accelerate
import numpy as np
import torch
import transformers

import feedline as fl
from feedline.huggingface import attach, register
from feedline.torch import DataLoader, as_dataset

DOCUMENTS = fl.items([[n + 1] * (n % 5 + 2) for n in range(46)]).shuffle()
EXAMPLES = [{"input_ids": [n % 50 + 1] * (n % 4 + 1), "labels": n} for n in range(203)]
PIPES = {
    "packed": DOCUMENTS.pack(8).batch(2).collate().map(lambda rows: {"input_ids": rows["tokens"]}),
    "sized": DOCUMENTS.map(lambda ids: {"input_ids": ids[:2]}).batch(2).collate(),
}


class Model(torch.nn.Module):
    """Its weights depend on the order of the batches, and through dropout on the global generator."""

    def __init__(self, dropout=0.2):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.drop, self.seen = torch.nn.Embedding(51, 4), torch.nn.Dropout(dropout), []

    def forward(self, input_ids, labels=None):
        if self.training:
            self.seen.append(input_ids.tolist())
        values = self.drop(self.embed(input_ids.long()))
        loss = values.square().mean() if self.training else labels.float().mean()
        return {"loss": loss, "logits": input_ids[:, :1].float()}


def pad(examples):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each["input_ids"]) for each in examples], batch_first=True)
    return {"input_ids": ids, "labels": torch.tensor([each["labels"] for each in examples])}


def options(folder, **changes):
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
    return {"output_dir": str(folder), "learning_rate": 0.1, "save_steps": 1, **quiet, **changes}


def trainer_for(folder, pipe, model=None, callbacks=None, **changes):
    arguments = transformers.TrainingArguments(**options(folder, **changes))
    trainer = transformers.Trainer(model or Model(), arguments, data_collator=pad, callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    attach(trainer, fl.Loader(PIPES[pipe]))
    return trainer


def weights(model):
    return torch.cat([part.detach().flatten() for part in model.parameters()]).tolist()


def train(folder, pipe, resume=None, **changes):
    trainer = trainer_for(folder, pipe, **changes)
    trainer.train(resume_from_checkpoint=resume)
    return {"seen": trainer.model.seen, "weights": weights(trainer.model), "steps": trainer.state.global_step}


def fine_tune(folder, resume=None):
    import datasets
    import tokenizers
    import trl

    torch.manual_seed(0)
    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, use_cache=False, **size))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="0")
    arguments = trl.SFTConfig(**options(folder, max_steps=8, save_steps=7, bf16=False, gradient_checkpointing=False))
    stand_in = datasets.Dataset.from_list([{"input_ids": [0, 0]}])
    trainer = trl.SFTTrainer(model, arguments, train_dataset=stand_in, processing_class=tokenizer)
    attach(trainer, fl.Loader(DOCUMENTS.pack(8).batch(2).collate().map(fl.causal_lm)))
    trainer.train(resume_from_checkpoint=resume)
    examples = fl.items([{"input_ids": [n, n + 1, 5][: n % 2 + 2]} for n in range(2, 9)])
    metrics = trainer.evaluate(fl.Loader(examples.map(lambda row: row | {"labels": row["input_ids"]}).batch(3)))
    return {"weights": weights(model), "loss": metrics["eval_loss"]}


def evaluate(folder):
    trainer = trainer_for(folder, "sized", max_steps=1)
    trainer.compute_metrics = lambda result: {"count": len(result.label_ids)}
    rows = fl.items(EXAMPLES)
    kinds = {
        "loader": fl.Loader(rows.batch(8)),
        "unknown length": rows.filter(bool).batch(8).map(pad),
        "own lanes": fl.Loader(rows.batch(8), uneven="pad", lanes=6),
        "dataset": as_dataset(rows),
        "one batch": rows.batch(500),
    }
    results = {}
    for kind, data in kinds.items():
        output = trainer.predict(data)
        assert (output.predictions[:, 0] == output.label_ids % 50 + 1).all()
        metrics = trainer.evaluate({"named": data})
        results[kind] = [output.label_ids.tolist(), metrics["eval_named_count"], metrics["eval_named_loss"]]
    return results


def own_loop(folder, kind, resume=None):
    """Two epochs with Accelerate, which accumulates over 4 batches. It saves after the second epoch's fourth."""
    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4), Model()
    torch.manual_seed(accelerator.process_index)
    rows = [{"input_ids": np.array([n])} for n in range(43)]
    loader = fl.Loader(PIPES["packed"]) if kind == "Loader" else DataLoader(rows, batch_size=2, shuffle=True)
    register(accelerator, loader)
    trained, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), loader)
    if resume:
        accelerator.load_state(resume)
    ends = []
    for epoch in range(bool(resume), 2):
        for step, batch in enumerate(loader, 1):
            with accelerator.accumulate(trained):
                accelerator.backward(trained(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            if (epoch, step) == (1, 4) and not resume:
                accelerator.save_state(folder)
                saved = len(model.seen)
        ends.append(accelerator.sync_gradients)
    return {"seen": model.seen, "weights": weights(model), "ends": ends, "saved": 0 if resume else saved}


def gather_metrics():
    accelerator = accelerate.Accelerator(cpu=True)
    padded = fl.Loader(fl.items(range(23)).filter(lambda n: n % 6 or n < 7).batch(2).collate(), uneven="pad", lanes=6)
    results = []
    for loader in padded, DataLoader(range(23), batch_size=4):
        results.append(
            [n for batch in register(accelerator, loader) for n in accelerator.gather_for_metrics(batch).tolist()]
        )
    return results


class Kill(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **objects):
        if state.global_step == 5:
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


PACKED = {"max_steps": 9, "gradient_accumulation_steps": 2}


def as_rank(rank):
    size = str(torch.distributed.get_world_size())
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", ACCELERATE_USE_CPU="1")
    # On several CPU ranks, transformers 4.57 loads its optimiser to the device "cpu:0", which torch does not know.
    torch.serialization.register_package(0, lambda _: None, lambda data, device: data if device == "cpu:0" else None)


def first_job(rank, record, folder):
    as_rank(rank)
    record("packed", train(folder / "packed", "packed", **PACKED))
    record("sized", train(folder / "sized", "sized", num_train_epochs=2))
    record("evaluated", evaluate(folder / "evaluated"))
    record("tuned", fine_tune(folder / "tuned"))
    record("gathered", gather_metrics())
    for kind in ("Loader", "DataLoader"):
        record(kind, own_loop(folder / kind, kind))
    with warnings.catch_warnings(record=True, action="always") as caught:
        plain = torch.utils.data.DataLoader(as_dataset(fl.items(range(8))), batch_size=2)
        list(accelerate.Accelerator(cpu=True).prepare(plain))
    record("warnings", [str(each.message) for each in caught])
    train(folder / "killed", "packed", callbacks=[Kill()], **PACKED)


def second_job(rank, record, folder):
    as_rank(rank)
    first = folder.parent / "first"
    record("packed", train(first / "killed", "packed", resume=True, **PACKED))
    record("tuned", fine_tune(folder / "tuned", str(first / "tuned" / "checkpoint-7")))
    for kind in ("Loader", "DataLoader"):
        record(kind, own_loop(None, kind, first / kind))
