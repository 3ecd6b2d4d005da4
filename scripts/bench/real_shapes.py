"""Times four layers of a published model on one GPU, beside transformers and beside `plan`.

The weights are random and the shapes are real. Both sides train in full and with LoRA, on the same
tokens in bf16, and then generate. Conclave packs documents; the peer takes plain sequences, which
is its fastest form. The last line sums up.
"""

import argparse
import json
import random
import statistics
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from steps import CONFIGS, Result

SHAPES: dict[str, dict[str, Any]] = {
    "qwen3": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "qwen3.5": {
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 248320,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "full_attention_interval": 4,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "gpt-oss": {
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "hidden_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "intermediate_size": 2880,
        "sliding_window": 128,
    },
}
# For --small: the most that each size may be.
SMALL = {"vocab_size": 300, "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"head_dim": 8, "num_experts": 8, "num_local_experts": 8, "sliding_window": 8}
SMALL |= {"moe_intermediate_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SMALL |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "full_attention_interval": 2}
SMALL |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
SMALL |= {"shared_expert_intermediate_size": 16}
RANK, BATCH, END_OF_TEXT = 16, 4, 256
FORMS = {"lora": [f"lora.rank={RANK}"], "full": ["lora.rank=0"]}
FORMS |= {"q4_k": [*FORMS["lora"], "lora.base_format=q4_k"]}
GIB = 2**30


def printed_by(*command: object) -> Result:
    """Standard error stays in the log, where gpu-check looks for fallbacks."""
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=False)
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    return {key: value for result in results for key, value in result.items()}


def write_tokens(file: Path, count: int, length: int, vocabulary: int) -> None:
    """Random tokens, in documents of about a quarter of a sequence."""
    draw = random.Random(1)
    tokens = [
        END_OF_TEXT if draw.random() < 4 / length else draw.randrange(vocabulary)
        for _ in range(count)
    ]
    file.write_bytes(struct.pack(f"<256i{count}I", 20240801, 7, count, *[0] * 253, *tokens))


def train(folder: Path, form: str, length: int, steps: int, gpu: str) -> tuple[Result, Result]:
    """Returns what was measured, which is nothing if the run failed, and what `plan` expects."""
    run = folder / form
    settings = [CONFIGS / "finetune.yaml", f"train.init_from={folder / 'model'}", f"output={run}"]
    settings += [f"data.train={folder / 'tokens.bin'}", "data.validation_fraction=0"]
    settings += [*FORMS[form], f"model.context_length={length}", "parallel.device=cuda"]
    settings += [f"train.batch_size={BATCH}", f"train.steps={steps}", "train.epochs=null"]
    settings += ["optimizer.state_precision=bf16", "optimizer.lr=1e-5", "checkpoint.keep=0"]
    plan = printed_by("conclave", "plan", *settings, "--ranks=1", f"--gpu={gpu}", "--json")
    planned = {
        "tokens_per_second": plan["estimated_tokens_per_second"],
        "peak_bytes": plan["peak_bytes_per_rank"] - plan["bytes_per_rank"]["runtime"],
    }
    if not (result := printed_by("conclave", "train", *settings, "--json")):
        return {}, planned
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    print("seconds in each phase:", lines[-1]["phase_seconds"])
    # The first step warms up, and the last waits for the GPU in every phase.
    speed = statistics.median(line["tokens_per_second"] for line in lines[1:-1])
    return {"tokens_per_second": speed, "peak_bytes": result["peak_device_bytes"]}, planned


def ratio(ours: Result, other: Result, key: str = "tokens_per_second") -> str:
    return f"{ours[key] / other[key]:.2f}" if ours.get(key) and other.get(key) else "?"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("--gpu", default="h100", help="the GPU that `plan` assumes")
    parser.add_argument("--small", action="store_true", help="tiny sizes, and the peer on the CPU")
    args = parser.parse_args()
    shape = SHAPES[args.model] | {"num_hidden_layers": 4}
    length, steps, new_tokens = (32, 3, 4) if args.small else (1024, 8, 64)
    if args.small:
        shape = {key: SMALL.get(key, value) for key, value in shape.items()}

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tokens(folder / "tokens.bin", steps * BATCH * length + 1, length, shape["vocab_size"])
        device = "cpu" if args.small else "cuda"
        request: dict[str, object] = {"shape": shape, "folder": name, "device": device}
        request |= {"rank": RANK, "batch": BATCH, "length": length, "new_tokens": new_tokens}
        peer_script = Path(__file__).with_name("real_shapes_peer.py")
        peer = printed_by(sys.executable, peer_script, json.dumps(request))
        if not peer:
            sys.exit("error: transformers could not make the model")
        ours, plan = {}, {}
        for form in FORMS:
            ours[form], plan[form] = train(folder, form, length, steps, args.gpu)
        generate = ["generate", folder / "model", "--prompt=The ", "--temperature=0", "--json"]
        ours["generate"] = printed_by(
            "conclave", *generate, f"--max-tokens={new_tokens}", "--device=cuda"
        )

    print("| Work | By | Tokens/s | Peak GiB |\n| --- | --- | --- | --- |")
    for form in ours:
        for side, results in [("Conclave", ours), ("transformers", peer), ("plan", plan)]:
            if found := results.get(form):
                peak = f"{found['peak_bytes'] / GIB:.2f}" if found.get("peak_bytes") else ""
                print(f"| {form} | {side} | {found['tokens_per_second']:.0f} | {peak} |")
    if failed := [form for form, result in ours.items() if not result]:
        sys.exit(f"error: Conclave failed in: {', '.join(failed)}")
    print(f"LoRA on q4_k has {ratio(ours['q4_k'], ours['lora'])} of the speed of that on bf16")
    speeds = (f"{form} {ratio(ours[form], peer.get(form, {}))}" for form in ours if form != "q4_k")
    print(
        f"speed over transformers: {', '.join(speeds)}; over plan:",
        *(ratio(ours[form], plan[form]) for form in plan),
        "in speed,",
        *(ratio(ours[form], plan[form], "peak_bytes") for form in plan),
        "in memory",
    )


if __name__ == "__main__":
    main()
