"""Times one variant of the PyTorch baseline on a Conclave configuration, and prints a JSON line.

The baseline is transformers' Qwen3-MoE or Qwen3.5, with grouped experts, fused AdamW, clipping and
its balance loss. Under torchrun it uses DistributedDataParallel. Its optimizer state has the
model's precision, unless --fp32-state gives it fp32 master weights and moments, as Conclave has.
"""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def hybrid_settings(model: dict[str, Any]) -> dict[str, Any]:
    return {
        "layer_types": [
            "linear_attention" if layer in model["delta_layers"] else "full_attention"
            for layer in range(model["num_layers"])
        ],
        "partial_rotary_factor": model["rope_dim"] / model["head_dim"],
        "linear_num_value_heads": model["recurrent_heads"],
        "linear_num_key_heads": model["recurrent_key_heads"],
        "linear_key_head_dim": model["head_dim"],
        "linear_value_head_dim": model["head_dim"],
    }


def build_model(config: dict[str, Any]) -> torch.nn.Module:
    model, moe = config["model"], config["moe"]
    settings: dict[str, Any] = {
        "vocab_size": model["vocab_size"],
        "hidden_size": model["emb_dim"],
        "num_hidden_layers": model["num_layers"],
        "num_attention_heads": model["num_heads"],
        "num_key_value_heads": model.get("num_kv_heads", model["num_heads"]),
        "head_dim": model.get("head_dim", model["emb_dim"] // model["num_heads"]),
        "max_position_embeddings": model["context_length"],
        "moe_intermediate_size": moe["expert_dim"],
        "num_experts": moe["num_experts"],
        "num_experts_per_tok": moe["top_k"],
        "norm_topk_prob": True,
        "output_router_logits": True,
        "router_aux_loss_coef": 0.01,
        "use_cache": False,
        "experts_implementation": "grouped_mm",
    }
    if "delta_layers" in model:
        settings |= hybrid_settings(model) | {"shared_expert_intermediate_size": moe["expert_dim"]}
    family = "qwen3_5_moe_text" if "delta_layers" in model else "qwen3_moe"
    peer: torch.nn.Module = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **settings)
    )
    return peer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--precision", choices=DTYPES, required=True)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--fp32-state", action="store_true")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--warmup", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    config = yaml.safe_load(args.config.read_text(encoding="utf-8-sig"))
    ranks, rank = int(os.environ.get("WORLD_SIZE", "1")), int(os.environ.get("RANK", "0"))
    on_gpu = args.device == "cuda"
    torch.manual_seed(1)
    with torch.device(args.device):
        model: Any = build_model(config).to(DTYPES[args.precision]).train()
    parameters = list(model.parameters())
    masters = [p.detach().to(torch.float32, copy=True) for p in parameters if args.fp32_state]
    optimized = masters or parameters
    optimizer = torch.optim.AdamW(optimized, lr=6e-5, betas=(0.9, 0.95), fused=True)
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if args.compile:
        model = torch.compile(model)

    torch.manual_seed(2 + rank)
    shape = (config["train"]["batch_size"] // ranks, config["model"]["context_length"])
    seconds = []
    for _ in range(args.warmup + args.steps):
        tokens = torch.randint(config["model"]["vocab_size"], shape, device=args.device)
        start = time.perf_counter()
        model(input_ids=tokens, labels=tokens).loss.backward()
        for parameter, master in zip(parameters, masters, strict=False):
            master.grad, parameter.grad = parameter.grad.float(), None
        torch.nn.utils.clip_grad_norm_(optimized, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if masters:
            torch._foreach_copy_([parameter.detach() for parameter in parameters], masters)
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)

    if rank == 0:
        # A gradient and two moments for each weight that the optimizer updates.
        state = [*parameters, *masters, *optimized * 3]
        result = {
            "step_seconds": seconds[args.warmup :],
            "parameters": sum(parameter.numel() for parameter in parameters),
            "peak_device_bytes": torch.cuda.max_memory_allocated() if on_gpu else None,
            "state_bytes": sum(tensor.nbytes for tensor in state),
        }
        print(json.dumps(result))
    if ranks > 1:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
