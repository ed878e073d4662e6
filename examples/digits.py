"""Train on handwritten digits, kill the trainer in mid-epoch, resume on other workers, and get the same weights.

Run it with `make demo`, or with `python digits.py` wherever feedline is installed.

digits.csv.gz holds the 1,797 test images of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak,
UCI Machine Learning Repository, CC BY 4.0), as scikit-learn ships them.
"""

import hashlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np

import feedline as fl

EPOCHS = 8
SAVE_EVERY = 10
KILL_AT = 163


def to_sample(numbered_row):
    number, row = numbered_row
    image = np.array(row[:64], np.float32).reshape(8, 8) / 16
    return {"__key__": f"{number:04d}", "npy": image, "cls": int(row[64])}


def write_data(folder):
    rows = fl.read_csv(Path(__file__).with_name("digits.csv.gz"), header=False)
    samples = rows.enumerate().map(to_sample)
    fl.write_shards(samples.header(1500), f"{folder}/train-{{:02d}}.tar", max_items=150)
    fl.write_shards(samples.skip(1500), f"{folder}/test-{{:02d}}.tar")


def to_pair(sample):
    return sample["npy"], sample["cls"]


def augment(pair, rng):
    image, label = pair
    return image * rng.uniform(0.8, 1.2) + rng.normal(0, 0.1, image.shape), label


def training_batches(folder):
    shards = fl.files(f"{folder}/train-*.tar").shuffle()
    samples = fl.read_webdataset(shards, interleave=2).shuffle(buffer_size=300)
    return samples.decode().map(to_pair).random_map(augment).batch(32).collate()


def predict(model, images):
    hidden = np.maximum(images.reshape(-1, 64) @ model["first"], 0)
    return hidden, hidden @ model["second"]


def learn(model, images, labels, rate=0.3):
    """One step of gradient descent on the cross-entropy."""
    hidden, logits = predict(model, images)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    error = (odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[labels]) / len(labels)
    model["first"] -= rate * images.reshape(-1, 64).T @ (error @ model["second"].T * (hidden > 0))
    model["second"] -= rate * hidden.T @ error


def save(checkpoint, model, step, loader):
    # The weights and the loader's position go into one file, which a rename makes appear whole or not at all.
    draft = checkpoint.with_suffix(".draft.npz")
    np.savez(draft, **model, step=step, loader=json.dumps(loader.state_dict()))
    draft.replace(checkpoint)


def load(checkpoint):
    with np.load(checkpoint) as saved:
        return {name: saved[name] for name in ("first", "second")}, int(saved["step"]), json.loads(str(saved["loader"]))


def train(folder, checkpoint, workers, kill_at=None):
    with fl.Loader(training_batches(folder), workers=workers, seed=0, progress=True) as loader:
        if checkpoint.exists():
            model, step, state = load(checkpoint)
            loader.load_state_dict(state)
            print(f"   resuming at step {step}, in epoch {loader.epoch}, from {len(json.dumps(state)):,} bytes of JSON")
        else:
            rng = np.random.default_rng(0)
            model, step = {"first": rng.normal(0, 0.1, (64, 64)), "second": rng.normal(0, 0.1, (64, 10))}, 0

        for _ in range(loader.epoch, EPOCHS):
            for images, labels in loader:
                learn(model, images, labels)
                step += 1
                if step % SAVE_EVERY == 0:
                    save(checkpoint, model, step, loader)
                if step == kill_at:
                    os.kill(os.getpid(), signal.SIGKILL)  # as when the machine is taken away: no handler, no clean-up
        save(checkpoint, model, step, loader)


def run_trainer(*arguments):
    """Train in a new process, as a job scheduler would, and return its exit status."""
    trainer = multiprocessing.get_context("spawn").Process(target=train, args=arguments)
    trainer.start()
    trainer.join()
    return trainer.exitcode


def report(name, folder, checkpoint):
    """Print how a run ended, and return its weights as bytes."""
    model, step, _ = load(checkpoint)
    images, labels = next(iter(fl.read_webdataset(f"{folder}/test-*.tar").decode().map(to_pair).batch(297).collate()))
    accuracy = np.mean(predict(model, images)[1].argmax(axis=1) == labels)
    weights = model["first"].tobytes() + model["second"].tobytes()
    print(
        f"   {name:<9} {step} steps, test accuracy {accuracy:.1%}, SHA-256 {hashlib.sha256(weights).hexdigest()[:16]}"
    )
    return weights


def main():
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        unbroken, resumed = Path(folder, "unbroken.npz"), Path(folder, "resumed.npz")

        print("1. Write the digits as tar shards")
        write_data(folder)

        print(f"2. Train for {EPOCHS} epochs on 2 workers, without a break")
        if run_trainer(folder, unbroken, 2) != 0:
            sys.exit("The unbroken run failed.")

        print(f"3. Train again, and kill the trainer at step {KILL_AT}")
        if run_trainer(folder, resumed, 2, KILL_AT) != -signal.SIGKILL:
            sys.exit("The trainer ended before it was killed.")

        print("\n4. Resume from its last checkpoint, on 3 workers")
        if run_trainer(folder, resumed, 3) != 0:
            sys.exit("The resumed run failed.")

        print("5. Compare the weights")
        if report("unbroken", folder, unbroken) != report("resumed", folder, resumed):
            sys.exit("The weights differ.")
        print("The weights are equal, bit for bit.")


if __name__ == "__main__":
    main()
