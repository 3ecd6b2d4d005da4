"""Times DeepSpeed's expert parallelism on CPU ranks, under torchrun, and prints a JSON line.

The model is that of peer.py. DeepSpeed's AutoEP replaces its MoE layers with its own, which drop
no token. The balance loss is left out, in the peer's favour.
"""

import argparse
import json
import os
import time
from pathlib import Path

import deepspeed
import torch
import yaml
from peer import DTYPES, build_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--precision", choices=DTYPES, required=True)
    parser.add_argument("--products", choices=["grouped", "looped"], default="grouped")
    parser.add_argument("--warmup", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    config = yaml.safe_load(args.config.read_text(encoding="utf-8-sig"))
    ranks, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    shape = (config["train"]["batch_size"] // ranks, config["model"]["context_length"])
    torch.manual_seed(1)
    model = build_model(config).train()
    parameters = sum(parameter.numel() for parameter in model.parameters())
    deepspeed.init_distributed("gloo")
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=lambda weights: torch.optim.AdamW(weights, 6e-5, (0.9, 0.95), fused=True),
        config={
            "train_micro_batch_size_per_gpu": shape[0],
            "gradient_clipping": 1.0,
            "bf16": {"enabled": args.precision == "bf16"},
            "expert_parallel": {
                "enabled": True,
                "autoep_size": ranks,
                "use_grouped_mm": args.products == "grouped",
            },
        },
    )

    torch.manual_seed(2 + rank)
    seconds = []
    for _ in range(args.warmup + args.steps):
        tokens = torch.randint(config["model"]["vocab_size"], shape)
        start = time.perf_counter()
        engine.backward(engine(input_ids=tokens, labels=tokens, output_router_logits=False).loss)
        engine.step()
        seconds.append(time.perf_counter() - start)

    if sum(parameter.numel() for parameter in engine.parameters()) >= parameters:
        raise SystemExit("error: DeepSpeed has not sharded the experts")
    torch.distributed.destroy_process_group()
    if rank == 0:
        print(json.dumps({"step_seconds": seconds[args.warmup :], "parameters": parameters}))


if __name__ == "__main__":
    main()
