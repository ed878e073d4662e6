"""Check the trainers' integrations on one GPU, in about a minute and with no network.

    python scripts/check_cuda_trainers.py [--cpu]

It needs torch, transformers, accelerate, lightning, jax and orbax-checkpoint. `--cpu` runs the same checks without a
GPU.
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
        config._attn_implementation = "eager"  # The fused kernels' gradients are not deterministic.
        quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": ON_CPU}
        # An epoch has 7 batches, so its third step is a short one.
        steps = {"max_steps": 7, "save_steps": 4, "gradient_accumulation_steps": 3}
        arguments = transformers.TrainingArguments(folder, **steps, **quiet)
        built = transformers.Trainer(transformers.LlamaForCausalLM(config), arguments)
        attach(built, fl.Loader(PIPE, workers=2))
        built.train(resume_from_checkpoint=resume)
        return built

    torch.use_deterministic_algorithms(True, warn_only=True)
    unbroken, resumed = train(None), train(f"{folder}/checkpoint-4")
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


def lightning_trainer(folder: str) -> str:
    import lightning
    import torch

    from feedline.torch import LightningLoader

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def train_dataloader(self) -> LightningLoader:
            pipe = DOCUMENTS.shuffle().pack(32, end_token=1).batch(4).collate(to="torch").pin_memory()
            return LightningLoader(fl.Loader(pipe), self.trainer)

        def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
            assert ON_CPU or batch["tokens"].is_cuda
            self.seen.append(batch["tokens"].tolist())
            return (self.weight - batch["tokens"].float().mean()) ** 2

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(resume: str | None) -> Module:
        saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=10)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        place = {"accelerator": "cpu" if ON_CPU else "cuda", "devices": 1}
        lightning.Trainer(max_steps=13, callbacks=saving, **place, **quiet).fit(module := Module(), ckpt_path=resume)
        return module

    unbroken, resumed = fit(None), fit(f"{folder}/step=10.ckpt")
    assert resumed.seen == unbroken.seen[10:] != []
    assert resumed.weight.item() == unbroken.weight.item(), "the weights differ"
    return "resumed in the second epoch with equal weights"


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
    for check in (trainer, accelerator, lightning_trainer, jax_loader):
        with tempfile.TemporaryDirectory() as folder:
            try:
                print(f"ok      {check.__name__}: {check(folder)}", flush=True)
            except Exception:
                failures += 1
                print(f"FAILED  {check.__name__}:\n{traceback.format_exc()}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main())
