"""Makes a tiny PEFT LoRA adapter for SmolLM2-135M. Run it with an engine's Python.

    tiny_lora.py OUT_DIR SEED [LAYERS]

The weights are random, and large enough to change greedy output. One seed always gives the same file.
LAYERS is how many of the first layers are adapted. With the default of 1, the adapter also fits a model
that has been cut down to one layer.
"""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

HIDDEN, KEYS, RANK = 576, 192, 8
# Each adapted projection, with the size of its output. SGLang wants q, k and v together.
PROJECTIONS = {"q_proj": HIDDEN, "k_proj": KEYS, "v_proj": KEYS, "o_proj": HIDDEN}
DEVIATION = 0.15


def write_adapter(folder: Path, seed: int, layers: int = 1) -> None:
    rng, weights = np.random.default_rng(seed), {}
    for layer in range(layers):
        for projection, size in PROJECTIONS.items():
            name = f"base_model.model.model.layers.{layer}.self_attn.{projection}"
            for half, shape in [("lora_A", (RANK, HIDDEN)), ("lora_B", (size, RANK))]:
                weights[f"{name}.{half}.weight"] = rng.normal(0, DEVIATION, shape).astype(np.float32)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "r": RANK,
        "lora_alpha": 2 * RANK,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": list(PROJECTIONS),
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4) or not all(word.isdigit() for word in sys.argv[2:]):
        sys.exit(f"usage: {sys.argv[0]} OUT_DIR SEED [LAYERS]")
    write_adapter(Path(sys.argv[1]), *map(int, sys.argv[2:]))
