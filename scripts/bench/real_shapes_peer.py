"""The other side of real_shapes.py: makes and saves the model, and times transformers on it.

It prints a line of JSON after each part, so a part that fails costs only its own figures.
"""

import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

REQUEST = json.loads(sys.argv[1])
DEVICE = torch.device(REQUEST["device"])
FOLDER = Path(REQUEST["folder"])


def seconds_for(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def make_model() -> Any:
    with DEVICE:
        config = AutoConfig.for_model(**REQUEST["shape"])
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def training_speed(model: Any) -> float:
    tokens = torch.frombuffer(bytearray((FOLDER / "tokens.bin").read_bytes()), dtype=torch.int32)
    batches = tokens[256:-1].view(-1, REQUEST["batch"], REQUEST["length"]).to(DEVICE, torch.long)
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, weight_decay=0, fused=True)

    def step(ids: torch.Tensor) -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    seconds = [seconds_for(partial(step, batch)) for batch in batches]
    return batches[0].numel() / statistics.median(seconds[1:])


def lora_speed(model: Any) -> float:
    from peft import LoraConfig, get_peft_model

    adapters = LoraConfig(
        r=REQUEST["rank"],
        target_modules=[
            "q_proj",
            "k_proj",
            "v_proj",
            "o_proj",
            "in_proj_qkv",
            "in_proj_z",
            "out_proj",
        ],
        target_parameters=[
            name
            for name, weight in model.named_parameters()
            if weight.dim() == 3 and "experts" in name
        ],
    )
    return training_speed(get_peft_model(model, adapters))


def generating_speed(model: Any) -> float:
    count: int = REQUEST["new_tokens"]
    prompt = torch.tensor([list(b"The ")], device=DEVICE)
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    generate = partial(model.eval().generate, prompt, **options)
    seconds_for(generate)  # warms up
    return count / seconds_for(generate)


def main() -> None:
    model = make_model()
    model.save_pretrained(FOLDER / "model")
    print(json.dumps({"saved": True}), flush=True)
    # LoRA comes last, since it freezes the model.
    for form, speed in [
        ("generate", generating_speed),
        ("full", training_speed),
        ("lora", lora_speed),
    ]:
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        try:
            result = {"tokens_per_second": speed(model)}
        except Exception:
            traceback.print_exc()
            model.zero_grad()
            continue
        if DEVICE.type == "cuda":
            result["peak_bytes"] = torch.cuda.max_memory_allocated()
        print(json.dumps({form: result}), flush=True)


if __name__ == "__main__":
    main()
