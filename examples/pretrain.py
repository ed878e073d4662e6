"""Train a small language model on 2 ranks, get killed, and resume on 3 ranks with rows twice as long.

    python examples/pretrain.py

It needs `feedline[text,torch]` and transformers, and starts this file under torchrun twice, with gloo on loopback. One
source is Python's manual as raw text, and the other is code from the standard library as token files. `train` is the
part to copy.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import feedline as fl

VOCABULARY, END_OF_TEXT = 2000, 0
SAVE_EVERY, KILL_AT, LAST_STEP = 10, 24, 40


def prepare(folder):
    """Train a tokenizer, write the manual as JSON Lines, and tokenize the code into Megatron files."""
    from tokenizers import ByteLevelBPETokenizer

    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py"))
    manual = [part for topic in topics.values() for part in topic.split("\n\n")]
    code = [part for path in modules for part in path.read_text(encoding="utf-8").split("\n\n")]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(manual + code, VOCABULARY, show_progress=False, special_tokens=["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    fl.write_shards([{"text": text} for text in manual], f"{folder}/manual-{{:02d}}.jsonl", max_items=500)
    fl.write_shards(fl.items(code).tokenize(folder), f"{folder}/code-{{:02d}}.bin", max_items=500)


def batches(folder, row_length):
    manual = fl.read_jsonl(fl.files(f"{folder}/manual-*.jsonl").shuffle()).shuffle(200)
    sources = {
        "manual": manual.tokenize(folder, field="text"),
        "code": fl.read_tokens(f"{folder}/code-*.bin").shuffle(),
    }
    rows = fl.mix(sources, {"manual": 1, "code": 3}, by=len, stop="never").pack(row_length, end_token=END_OF_TEXT)
    return rows.batch(4).collate(to="torch").map(fl.causal_lm)


def train(folder, row_length, kill_at):
    import torch
    import torch.distributed as dist
    from transformers import LlamaConfig, LlamaForCausalLM

    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    network = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes))
    optimizer = torch.optim.AdamW(network.parameters(), lr=5e-3)
    loader, done = fl.Loader(batches(folder, row_length), seed=0), 0

    if (path := folder / "checkpoint.pt").exists():
        checkpoint = torch.load(path)
        network.load_state_dict(checkpoint["network"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        loader.load_state_dict(checkpoint["data"], allow_changes=True)
        done = checkpoint["step"]

    model = torch.nn.parallel.DistributedDataParallel(network)
    with loader, open(folder / f"log-{rank}-of-{world_size}.jsonl", "w", buffering=1) as log:
        for step, batch in zip(range(done + 1, LAST_STEP + 1), loader, strict=False):
            loss = model(**batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            records = [[origin.source, origin.path, origin.index, origin.tokens.start] for origin in loader.origins()]
            print(json.dumps({"step": step, "loss": loss.item(), "records": records}), file=log)
            if step % SAVE_EVERY == 0:
                dist.all_gather_object(states := [None] * world_size, loader.state_dict())
                if rank == 0:
                    parts = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
                    torch.save(parts | {"data": fl.merge_states(states), "step": step}, folder / "checkpoint.partial")
                    os.replace(folder / "checkpoint.partial", path)
            if step == kill_at and rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
    del model  # If it outlives the group, its destructor can deadlock with gloo's threads.
    dist.destroy_process_group()


def torchrun(ranks, folder, row_length, kill_at=0):
    """Run the job, and return its ranks' log lines."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    command += [__file__, f"--train={folder}", f"--row-length={row_length}", f"--kill-at={kill_at}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True)
    logs = [folder / f"log-{rank}-of-{ranks}.jsonl" for rank in range(ranks)]
    lines = [json.loads(line) for log in logs if log.exists() for line in log.read_text().splitlines()]
    if bool(done.returncode) != bool(kill_at) or max((line["step"] for line in lines), default=0) < kill_at:
        sys.exit(f"torchrun ended with status {done.returncode}.\n{done.stderr}")
    return lines


def losses(lines):
    steps = min(line["step"] for line in lines), max(line["step"] for line in lines)
    means = [sum(found := [line["loss"] for line in lines if line["step"] == step]) / len(found) for step in steps]
    return f"loss {means[0]:.2f} at step {steps[0]}, and {means[1]:.2f} at step {steps[1]}"


def show(folder):
    import torch

    prepare(folder)
    saved_at = KILL_AT - KILL_AT % SAVE_EVERY
    before = [line for line in torchrun(2, folder, 64, KILL_AT) if line["step"] <= saved_at]
    print(f"2 ranks, rows of 64: {losses(before)}. Killed at step {KILL_AT}.", flush=True)
    after = torchrun(3, folder, 128)
    print(f"3 ranks, rows of 128: {losses(after)}.")

    begun = Counter(tuple(record) for line in before + after for *record, first in line["records"] if first == 0)
    print(f"Trained on {len(begun):,} documents. {begun.total() - len(begun)} were begun twice.")
    counts = torch.load(folder / "checkpoint.pt")["data"]["sources"]
    for name, source in counts.items():
        share = source["size"] / sum(each["size"] for each in counts.values())
        print(f"{name}: {source['items']:,} documents, {source['size']:,} tokens, {share:.1%} of all.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the data, logs and checkpoint there")
    parser.add_argument("--train", type=Path, metavar="FOLDER", help="be one rank, under torchrun")
    parser.add_argument("--row-length", type=int, default=64, metavar="TOKENS")
    parser.add_argument("--kill-at", type=int, default=0, metavar="STEP")
    arguments = parser.parse_args()
    if arguments.train:
        train(arguments.train, arguments.row_length, arguments.kill_at)
    elif arguments.keep:
        arguments.keep.mkdir(parents=True)
        show(arguments.keep)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            show(Path(scratch))
