"""Small training steps of four architectures. Run as a script, it counts FLOPs and peak memory without diag."""

import json
import os
import re
from pathlib import Path
from typing import Any

import torch
import transformers as hf

NAME = os.environ["ARCHITECTURE"]
_ENCODER = {"hidden_size": 192, "num_hidden_layers": 3, "num_attention_heads": 3, "intermediate_size": 768}


def get_model() -> Any:
    plain: dict[str, Any] = {"attn_implementation": "eager"}  # torch's counter has no formula for fused CPU attention
    if NAME == "ViT":
        return hf.ViTForImageClassification(hf.ViTConfig(image_size=96, **_ENCODER, **plain))
    if NAME == "GPT-2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=192, n_layer=3, n_head=3, vocab_size=2048, **plain))
    if NAME == "T5":
        sizes: dict[str, Any] = {"vocab_size": 2048, "d_model": 192, "d_ff": 768, "num_layers": 2, "num_heads": 3}
        return hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, **sizes, **plain))
    return hf.ResNetForImageClassification(hf.ResNetConfig(hidden_sizes=[64, 128, 256], depths=[2, 2, 2]))


def get_inputs() -> dict[str, torch.Tensor]:
    if NAME in ("ViT", "ResNet"):
        return {"pixel_values": torch.randn(8, 3, 96, 96), "labels": torch.randint(2, (8,))}
    tokens = torch.randint(2048, (4, 64))
    return {"input_ids": tokens, "labels": tokens}


def main() -> None:
    from torch.utils.flop_counter import FlopCounterMode

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, inputs = get_model().to(device).train(), {key: value.to(device) for key, value in get_inputs().items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for _ in range(15):
        optimizer.zero_grad()
        model(**inputs).loss.backward()
        optimizer.step()
    resident = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else resident
    with FlopCounterMode(display=False) as counter:
        model(**inputs).loss.backward()
    print(json.dumps({"flops": counter.get_total_flops(), "peak": peak}))


if __name__ == "__main__":
    main()
