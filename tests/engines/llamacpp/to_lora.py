"""Write a small random LoRA adapter for a GGUF model. It is strong enough to change any reply.

Usage: to_lora.py MODEL.gguf OUT.gguf
"""

import sys

import gguf
import numpy as np

RANK = 4
TARGET = "blk.0.ffn_down.weight"


def write_adapter(model: str, out: str) -> None:
    [tensor] = [tensor for tensor in gguf.GGUFReader(model).tensors if tensor.name == TARGET]
    inputs, outputs = map(int, tensor.shape)
    rng = np.random.default_rng(1)
    w = gguf.GGUFWriter(out, "llama")
    w.add_type(gguf.GGUFType.ADAPTER)
    w.add_string(gguf.Keys.Adapter.TYPE, "lora")
    w.add_float32(gguf.Keys.Adapter.LORA_ALPHA, RANK)
    w.add_tensor(f"{TARGET}.lora_a", rng.standard_normal((RANK, inputs), dtype=np.float32))
    w.add_tensor(f"{TARGET}.lora_b", rng.standard_normal((outputs, RANK), dtype=np.float32))
    w.write_header_to_file()
    w.write_kv_data_to_file()
    w.write_tensors_to_file()
    w.close()


if __name__ == "__main__":
    write_adapter(sys.argv[1], sys.argv[2])
