"""Check the trainers' integrations on one GPU, in under a minute and with no network.

    python scripts/check_cuda_trainers.py [--cpu]

It needs torch, transformers, accelerate, jax and orbax-checkpoint. `--cpu` runs the same checks without a GPU.
"""

import os
import sys
import tempfile
import traceback
from itertools import islice

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
os.environ.setdefault("HF_HUB_OFFLINE", "1")

import feedline as fl

ON_CPU = "--cpu" in sys.argv
DOCUMENTS = fl.items([[n % 60 + 2] * (n % 9 + 3) for n in range(120)])
PIPE = DOCUMENTS.shuffle().pack(32, end_token=1).batch(4, drop_last=True).collate().map(fl.causal_lm)


def trainer(folder: str) -> str:
    import torch
    import transformers

    from feedline.huggingface import attach

    def train(resume: str | None) -> transformers.Trainer:
        transformers.set_seed(0)
        size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=64, use_cache=False, attention_dropout=0.1, **size)
        quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": ON_CPU}
        arguments = transformers.TrainingArguments(folder, max_steps=12, save_steps=9, **quiet)
        built = transformers.Trainer(transformers.LlamaForCausalLM(config), arguments)
        attach(built, fl.Loader(PIPE))
        built.train(resume_from_checkpoint=resume)
        return built

    torch.use_deterministic_algorithms(True, warn_only=True)
    unbroken, resumed = train(None), train(f"{folder}/checkpoint-9")
    device = resumed.model.device
    assert ON_CPU or device.type == "cuda", device
    assert all(map(torch.equal, unbroken.model.parameters(), resumed.model.parameters())), "the weights differ"
    rows = len(resumed.predict(DOCUMENTS.header(11).map(lambda ids: {"input_ids": ids[:3]}).batch(4).collate())[0])
    assert rows == 11, rows
    return f"resumed in the second epoch on {device} with equal weights, and predicted 11 rows of 11"


def accelerator(folder: str) -> str:
    from accelerate import Accelerator

    from feedline.huggingface import register

    own = Accelerator(cpu=ON_CPU, gradient_accumulation_steps=2)
    loader = register(own, fl.Loader(PIPE))
    batches = iter(loader)
    device = next(batches)["input_ids"].device
    assert ON_CPU or device.type == "cuda", device
    own.save_state(folder)
    rest = [batch["input_ids"].tolist() for batch in batches]
    own.load_state(folder)
    assert [batch["input_ids"].tolist() for batch in loader] == rest != []
    return f"placed batches on {device}, and resumed"


def jax_loader(folder: str) -> str:
    import orbax.checkpoint as ocp

    import feedline.jax

    expected = [batch["input_ids"].tolist() for batch in fl.Loader(PIPE)]
    with feedline.jax.Loader(PIPE) as loader, feedline.jax.Loader(PIPE) as resumed:
        taken = [batch["input_ids"] for batch in islice(loader, 2)]
        with ocp.CheckpointManager(folder) as manager:
            manager.save(2, args=ocp.args.Composite(data=loader.save_args()))
            manager.wait_until_finished()
            manager.restore(2, args=ocp.args.Composite(data=resumed.restore_args()))
        taken += [batch["input_ids"] for batch in resumed]
    (device,) = {device for array in taken for device in array.devices()}
    assert ON_CPU or device.platform == "gpu", device
    assert [array.tolist() for array in taken] == expected
    return f"placed arrays on {device}, and resumed through Orbax"


def main() -> int:
    failures = 0
    for check in (trainer, accelerator, jax_loader):
        with tempfile.TemporaryDirectory() as folder:
            try:
                print(f"ok      {check.__name__}: {check(folder)}", flush=True)
            except Exception:
                failures += 1
                print(f"FAILED  {check.__name__}:\n{traceback.format_exc()}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main())
