"""feedline inside other libraries' training loops."""

import json
import shutil
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np

import feedline as fl
from bench.harness import Bench, dataset, stopwatch, workload

STEPS_AFTER = 3


def write_documents(folder, count):
    rng = np.random.default_rng(0)
    for shard in range(4):
        lines = (json.dumps({"text": "word " * int(size)}) for size in rng.integers(5, 40, count // 4))
        (folder / f"{shard}.jsonl").write_text("\n".join(lines) + "\n")


def as_bytes(document):
    return np.frombuffer(document["text"].encode(), np.uint8).astype(np.int32)


@workload("Hugging Face Trainer: a resume at step 5,000 against one at step 50")
def trainer_resume(bench: Bench) -> None:
    """Times `train(resume_from_checkpoint=...)` up to the end of three further steps, with a one-layer Llama.

    The data is JSON Lines, tokenized, shuffled in a buffer of 1,000 and packed into batches of 4 rows of 128, and step
    5,000 is in its first epoch. To spare the minutes of training up to there, each checkpoint is one that the Trainer
    wrote at step 1, with its step set and its loader advanced. Both sides must train on the batches that an unbroken
    pass has at their step.
    """
    import transformers

    from feedline.huggingface import attach

    early, late = 50, bench.size(5_000, quick=200)
    folder = dataset(f"trainer-documents-{late * 6}", lambda folder: write_documents(folder, late * 6))
    documents = fl.read_jsonl(str(folder / "*.jsonl")).map(as_bytes).shuffle(1_000)
    pipe = documents.pack(128, end_token=0).batch(4).collate().map(fl.causal_lm)

    def build(output, steps, **options):
        size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **size))
        quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
        trainer = transformers.Trainer(
            model, transformers.TrainingArguments(output, max_steps=steps, **quiet, **options)
        )
        trainer.remove_callback(transformers.PrinterCallback)
        attach(trainer, fl.Loader(pipe))
        return trainer

    def resume_at(step, scratch):
        checkpoint = shutil.copytree(scratch / "checkpoint-1", scratch / f"checkpoint-{step}")
        saved = checkpoint / "trainer_state.json"
        saved.write_text(json.dumps(json.loads(saved.read_text()) | {"global_step": step}))
        with fl.Loader(pipe) as loader:
            batches = iter(loader)
            for _ in islice(batches, step):
                pass
            (checkpoint / "feedline_state.json").write_text(json.dumps(loader.state_dict()))
            expected = [batch["input_ids"].tolist() for batch in islice(batches, STEPS_AFTER)]

        def side():
            trainer, seen = build(str(scratch / "resumed"), step + STEPS_AFTER, save_strategy="no"), []
            trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].tolist()))
            with stopwatch():
                trainer.train(resume_from_checkpoint=str(checkpoint))
            if seen != expected:
                raise ValueError(f"The resume at step {step} trained on other batches.")
            return 1

        return side

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        build(scratch, 1).train()
        sides = {f"step {step:,}": resume_at(step, Path(scratch)) for step in (late, early)}
        bench.race(sides, unit="resumes", rounds=9).time(*sides, at_most=1.5)
