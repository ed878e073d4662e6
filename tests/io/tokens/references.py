"""Megatron's and Mosaic's own readers and writers, from the folder that `make test` installs them in.

Both packages import their whole training stack in `__init__`. So their parent packages are entered here as empty ones,
and the modules that read and write files are imported as they are.
"""

import importlib
import sys
import types
from functools import cache
from pathlib import Path

import numpy as np

FOLDER = Path(sys.prefix) / "token-formats"


def _module(name, *empty_parents):
    assert FOLDER.is_dir(), f"{FOLDER} is missing. `make test` installs it."
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    for parent in empty_parents:
        package = sys.modules.setdefault(parent, types.ModuleType(parent))
        package.__path__ = [str(FOLDER.joinpath(*parent.split(".")))]
    return importlib.import_module(name)


@cache
def megatron():
    # The module takes one logging function from `utils`, which imports all of the model's parallelism.
    sys.modules["megatron.core.utils"] = types.SimpleNamespace(log_single_rank=lambda *arguments: None)
    return _module("megatron.core.datasets.indexed_dataset", "megatron", "megatron.core", "megatron.core.datasets")


@cache
def mosaic():
    return _module("streaming.base.format", "streaming", "streaming.base")


def write_megatron(prefix, documents, dtype=np.uint16, **options):
    """Each document is a list of sequences. Returns the path of the `.bin`."""
    import torch

    builder = megatron().IndexedDatasetBuilder(f"{prefix}.bin", dtype, **options)
    for document in documents:
        for sequence in document:
            builder.add_item(torch.tensor(sequence, dtype=torch.int64))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return f"{prefix}.bin"


def read_megatron(prefix):
    dataset = megatron().IndexedDataset(str(prefix).removesuffix(".bin"), mmap=False)
    starts = dataset.document_indices.tolist()
    sequences = [dataset[number].tolist() for number in range(len(dataset))]
    return [sum(sequences[start:stop], []) for start, stop in zip(starts, starts[1:], strict=False)]  # noqa: RUF007, RUF017


def write_mds(folder, columns, samples, **options):
    with mosaic().MDSWriter(out=str(folder), columns=columns, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return folder
