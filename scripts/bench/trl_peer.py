"""Trains LoRA with TRL's DPO or GRPO trainer, and prints the step times as JSON.

It recomputes no activations, which is faster than TRL's default, and has no loss for the routers.
"""

import argparse
import json
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())


def checksum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) % 97 / 97 for ids in completion_ids]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("objective", choices=["dpo", "grpo"])
    parser.add_argument("rows", type=Path)
    for name in ("rank", "batch", "samples", "new-tokens", "steps"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--attention-only", action="store_true")
    args = parser.parse_args()
    result, sys.stdout = sys.stdout, sys.stderr

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    experts = [name for name, weight in model.named_parameters() if weight.dim() == 3]
    adapters = LoraConfig(
        r=args.rank,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=None if args.attention_only else experts,
    )
    clock = Clock()
    rows = Dataset.from_list([json.loads(line) for line in args.rows.read_text().splitlines()])
    parts = {"model": model, "train_dataset": rows, "peft_config": adapters, "callbacks": [clock]}
    with tempfile.TemporaryDirectory() as folder:
        common = {"output_dir": folder, "max_steps": args.steps, "use_cpu": True, "bf16": True}
        common |= {"save_strategy": "no", "report_to": [], "gradient_checkpointing": False}
        common |= {"router_aux_loss_coef": 0}
        if args.objective == "dpo":
            order = {"train_sampling_strategy": "sequential"}
            settings = trl.DPOConfig(**common, **order, per_device_train_batch_size=args.batch)
            trl.DPOTrainer(args=settings, **parts).train()
        else:
            settings = trl.GRPOConfig(
                **common,
                per_device_train_batch_size=args.batch // 2,
                gradient_accumulation_steps=2,
                num_generations=args.samples,
                max_completion_length=args.new_tokens,
                shuffle_dataset=False,
            )
            trl.GRPOTrainer(args=settings, reward_funcs=checksum, **parts).train()
    seconds = [after - before for before, after in pairwise(clock.times)]
    print(json.dumps({"step_seconds": seconds}), file=result)


if __name__ == "__main__":
    main()
