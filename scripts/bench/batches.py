"""Times `conclave generate --prompts` beside llama.cpp, and prints a Markdown table.

Both compute the same prompts and completions on all cores, alternately, and neither counts loading.
llama.cpp is compiled for this CPU. It is given the tokens that Conclave drew, so it samples none.
The faster of its two kinds of attention counts. Speeds are in new tokens, over the whole time.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import llama_cpp as llama
from steps import CONFIGS
from transformers import AutoTokenizer

Sequences = list[tuple[list[int], list[int]]]  # the tokens of each prompt, and of its completion


def time_conclave(
    args: argparse.Namespace, file: Path, batch: int
) -> tuple[float, list[list[int]], int]:
    """Returns the speed, the completions and the peak memory."""
    command = ["conclave", "generate", args.model, f"--prompts={file}", f"--batch={batch}"]
    command += [f"--max-tokens={args.new_tokens}", f"--quantize={args.format}", "--precision=bf16"]
    with tempfile.TemporaryFile("w+") as lines:
        with subprocess.Popen(
            [*command, "--device=cpu"], stdout=lines, stderr=subprocess.PIPE, text=True
        ) as job:
            assert job.stderr
            log = job.stderr.read()
            peak = os.wait4(job.pid, 0)[2].ru_maxrss * 1024
        lines.seek(0)
        speed = re.search(r"at ([\d.]+) tokens/s", log)
        assert speed, log
        return float(speed[1]), [json.loads(line)["tokens"] for line in lines], peak


def decode(context: llama.llama_context_p, entries: list[tuple[int, int, int, bool]]) -> None:
    """Each entry is a sequence, a position, a token, and whether its logits are wanted."""
    batch = llama.llama_batch_init(len(entries), 0, 1)
    batch.n_tokens = len(entries)
    for i, (sequence, position, token, has_logits) in enumerate(entries):
        batch.token[i], batch.pos[i], batch.logits[i] = token, position, has_logits
        batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
    assert llama.llama_decode(context, batch) == 0
    llama.llama_batch_free(batch)


def time_llama(gguf: str, sequences: Sequences, flash_attention: int) -> float:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(gguf.encode(), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
    settings.n_seq_max, settings.flash_attn_type = len(sequences), flash_attention
    settings.n_ctx = settings.n_batch = len(sequences) * max(len(a + b) + 1 for a, b in sequences)
    context = llama.llama_init_from_model(model, settings)
    prompts = [
        (index, at, token, at == len(prompt) - 1)
        for index, (prompt, _) in enumerate(sequences)
        for at, token in enumerate(prompt)
    ]
    decode(context, prompts[:64])
    llama.llama_memory_clear(llama.llama_get_memory(context), True)
    start = time.perf_counter()
    decode(context, prompts)
    for step in range(max(len(drawn) for _, drawn in sequences) - 1):
        going = [(i, one) for i, one in enumerate(sequences) if step < len(one[1]) - 1]
        decode(
            context, [(i, len(prompt) + step, drawn[step], True) for i, (prompt, drawn) in going]
        )
    return sum(len(drawn) for _, drawn in sequences) / (time.perf_counter() - start)


def best_of_llama(gguf: str, sequences: Sequences) -> float:
    """In processes of their own, so that their threads are gone when Conclave runs."""
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        return max(pool.apply(time_llama, (gguf, sequences, kind)) for kind in (0, 1))


def write_prompts(file: Path, texts: list[str]) -> Path:
    file.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3, help="turns of each side")
    parser.add_argument("--format", choices=["bf16", "q8_0", "q4_k"], default="bf16")
    parser.add_argument("--tenfold", action="store_true", help="also time ten times the prompts")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer.encode((CONFIGS.parent / "docs" / "architecture.md").read_text())
    size = args.prompt_tokens
    texts = [str(tokenizer.decode(ids[i * size : (i + 1) * size])) for i in range(args.batch)]
    prompts = [tokenizer.encode(text) for text in texts]
    with tempfile.TemporaryDirectory() as folder:
        gguf = str(Path(folder, "model.gguf"))
        dtype = "q4_k_m" if args.format == "q4_k" else args.format
        export = ["conclave", "export", args.model, "--format=gguf", f"--dtype={dtype}"]
        subprocess.run([*export, "--no-check", f"--output={gguf}"], check=True)
        print("| Sequences at once | Conclave, tokens/s | llama.cpp |\n| --- | --- | --- |")
        for batch in (1, args.batch):
            file, rounds = write_prompts(Path(folder, "rows.jsonl"), texts[:batch]), []
            for _ in range(args.rounds):
                speed, drawn, peak = time_conclave(args, file, batch)
                rounds.append((speed, best_of_llama(gguf, list(zip(prompts, drawn, strict=False)))))
            ours, theirs = (statistics.median(side) for side in zip(*rounds, strict=True))
            print(f"| {batch} | {ours:.1f} | {theirs:.1f} |", flush=True)
        if args.tenfold:
            speed, _, more = time_conclave(args, write_prompts(file, texts * 10), args.batch)
            print(
                f"Ten times the prompts: {speed:.1f} tokens/s, in {more / peak:.3f} of the memory"
            )


if __name__ == "__main__":
    main()
