"""Writes a copy of a model with other weights. Run it with the Python of the engine that will load it.

Usage: other_weights.py random IN.gguf OUT.gguf
       other_weights.py random|8|4 IN_FOLDER OUT_FOLDER

A number rounds each matrix of the layers to that many bits, in groups of 32 with a scale each.
"""

import shutil
import sys
from pathlib import Path

GROUP = 32


def shuffle_gguf(source: Path, out: Path) -> None:
    import gguf
    import numpy as np

    shutil.copy(source, out)
    random = np.random.default_rng(0)
    for tensor in gguf.GGUFReader(out, "r+").tensors:
        if tensor.data.ndim == 2:
            tensor.data[:] = random.permutation(np.array(tensor.data))


def change_safetensors(kind: str, source: Path, out: Path) -> None:
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors", ".*"))
    torch.manual_seed(0)
    tensors = load_file(source / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.ndim != 2:
            continue
        if kind == "random":
            tensors[name] = torch.randn_like(tensor) * 0.02
        elif ".layers." in name:
            groups = tensor.float().reshape(-1, GROUP)
            step = groups.abs().amax(1, keepdim=True).clamp(min=1e-12) / (2 ** (int(kind) - 1) - 1)
            tensors[name] = ((groups / step).round() * step).reshape(tensor.shape).to(tensor.dtype)
    save_file(tensors, out / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    if sys.argv[2].endswith(".gguf"):
        shuffle_gguf(Path(sys.argv[2]), Path(sys.argv[3]))
    else:
        change_safetensors(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
