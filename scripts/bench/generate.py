"""Times `conclave generate` beside llama.cpp, and prints a Markdown table.

Both run the same model on all cores, alternately, and neither counts loading. llama.cpp is
compiled for this CPU, through its Python binding, because conda-forge's build uses only SSE. It is
timed after a warm-up run, and draws no tokens. Conclave is timed as it starts.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from llama_cpp import Llama
from steps import CONFIGS, conclave
from transformers import AutoTokenizer

Speeds = tuple[float, float]  # tokens a second, of the prompt and of new tokens


def time_conclave(model: str, prompt: str, count: int, temperature: int, form: str) -> Speeds:
    options = [f"--prompt={prompt}", f"--max-tokens={count}", f"--temperature={temperature}"]
    options += [f"--quantize={form}"]
    result = conclave(1, "generate", model, "--precision=bf16", "--device=cpu", *options)
    return result["prompt_tokens_per_second"], result["tokens_per_second"]


def time_llama(gguf: str, prompt: list[int], count: int, flash_attention: bool) -> Speeds:
    threads = len(os.sched_getaffinity(0))
    model = Llama(
        gguf,
        n_ctx=len(prompt) + count,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=flash_attention,
        verbose=False,
    )
    model.eval(prompt[::-1])
    model.reset()
    start = time.perf_counter()
    model.eval(prompt)
    middle = time.perf_counter()
    for index in range(count):
        model.eval([prompt[index % len(prompt)]])
    return len(prompt) / (middle - start), count / (time.perf_counter() - middle)


def time_llama_apart(*arguments: object) -> Speeds:
    """In a process of its own, so that its threads are gone when Conclave runs."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(time_llama, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3, help="turns of each side")
    parser.add_argument("--format", choices=["bf16", "q8_0", "q4_k"], default="bf16")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = (CONFIGS.parent / "docs" / "architecture.md").read_text()
    prompt = str(tokenizer.decode(tokenizer.encode(text)[: args.prompt_tokens]))
    with tempfile.TemporaryDirectory() as folder:
        gguf = str(Path(folder, "model.gguf"))
        dtype = "q4_k_m" if args.format == "q4_k" else args.format
        export = ["conclave", "export", args.model, "--format=gguf", f"--dtype={dtype}"]
        subprocess.run([*export, f"--output={gguf}"], check=True)
        same = gguf, tokenizer.encode(prompt), args.new_tokens
        rounds = [
            (
                time_conclave(args.model, prompt, args.new_tokens, 0, args.format),
                time_conclave(args.model, prompt, args.new_tokens, 1, args.format),
                time_llama_apart(*same, False),
                time_llama_apart(*same, True),
            )
            for _ in range(args.rounds)
        ]
    print("| Program | Prompt, tokens/s | New tokens/s |\n| --- | --- | --- |")
    names = [
        "Conclave, greedy",
        "Conclave, sampling",
        "llama.cpp",
        "llama.cpp with flash attention",
    ]
    for name, turns in zip(names, zip(*rounds, strict=True), strict=True):
        medians = [statistics.median(speeds) for speeds in zip(*turns, strict=True)]
        print(f"| {name} | {medians[0]:.0f} | {medians[1]:.1f} |")


if __name__ == "__main__":
    main()
