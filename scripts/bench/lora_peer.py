"""Trains LoRA with transformers and PEFT, and prints the step times as JSON."""

import argparse
import json
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

PRECISIONS = {"bf16": torch.bfloat16, "fp32": torch.float32}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--precision", choices=PRECISIONS, required=True)
    for name in ("rank", "batch", "length", "steps"):
        parser.add_argument(f"--{name}", type=int, required=True)
    args = parser.parse_args()

    ids = torch.tensor(AutoTokenizer.from_pretrained(args.model)(args.text.read_text()).input_ids)
    batches = ids[: args.steps * args.batch * args.length].view(-1, args.batch, args.length)
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=PRECISIONS[args.precision])
    adapters = LoraConfig(
        r=args.rank,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=[name for name, weight in base.named_parameters() if weight.dim() == 3],
    )
    model = get_peft_model(base, adapters).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-4, weight_decay=0, fused=True)
    seconds = []
    for batch in batches:
        start = time.perf_counter()
        model(batch, labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    count = sum(weight.numel() for weight in trained)
    print(json.dumps({"step_seconds": seconds, "trained_parameters": count}))


if __name__ == "__main__":
    main()
