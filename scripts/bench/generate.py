"""Times `conclave generate` beside llama.cpp, and prints a Markdown table.

Both run the same bf16 weights on all cores, alternately, and neither counts loading. Conclave
continues a prompt in a new process. llama-bench times a prompt of the same length after a warm-up
run, and then as many new tokens after it.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from steps import CONFIGS, conclave
from transformers import AutoTokenizer

Speeds = tuple[float, float]  # tokens a second, of the prompt and of new tokens


def time_conclave(model: str, prompt: str, count: int) -> Speeds:
    options = [f"--prompt={prompt}", f"--max-tokens={count}", "--temperature=0"]
    result = conclave(1, "generate", model, "--precision=bf16", "--device=cpu", *options)
    return result["prompt_tokens_per_second"], result["tokens_per_second"]


def time_llama(model: Path, length: int, count: int, attention: str) -> Speeds:
    def speed(*sizes: object) -> float:
        command = [f"{os.environ['LLAMA_BIN']}/llama-bench", "-m", model, "-r", 1, "-o", "json"]
        command += ["-t", len(os.sched_getaffinity(0)), "-fa", attention, *sizes]
        done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
        return float(json.loads(done.stdout)[0]["avg_ts"])

    return speed("-p", length, "-n", 0), speed("-p", 0, "-n", count, "-d", length)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3, help="turns of each side")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = (CONFIGS.parent / "docs" / "architecture.md").read_text()
    prompt = str(tokenizer.decode(tokenizer.encode(text)[: args.prompt_tokens]))
    sizes = len(tokenizer.encode(prompt)), args.new_tokens
    with tempfile.TemporaryDirectory() as folder:
        gguf = Path(folder, "model.gguf")
        export = ["conclave", "export", args.model, "--format=gguf", "--dtype=bf16"]
        subprocess.run([*export, f"--output={gguf}"], check=True)
        rounds = [
            (
                time_conclave(args.model, prompt, args.new_tokens),
                time_llama(gguf, *sizes, attention="0"),
                time_llama(gguf, *sizes, attention="1"),
            )
            for _ in range(args.rounds)
        ]
    print("| Program | Prompt, tokens/s | New tokens/s |\n| --- | --- | --- |")
    names = ["Conclave", "llama.cpp", "llama.cpp with flash attention"]
    for name, turns in zip(names, zip(*rounds, strict=True), strict=True):
        medians = [statistics.median(speeds) for speeds in zip(*turns, strict=True)]
        print(f"| {name} | {medians[0]:.0f} | {medians[1]:.1f} |")


if __name__ == "__main__":
    main()
