"""Times `conclave prepare` against tiktoken's batch encoder, and measures its memory."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tiktoken
import tiktoken.load

PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
TURNS = 5


def prepare(source: Path, tokenizer: Path, output: Path) -> tuple[float, float]:
    """Runs `conclave prepare`, and returns its seconds and peak megabytes.

    A child's peak memory starts at its parent's, so a small intermediate process spawns it.
    """
    spawn = (
        "import os, sys; _, status, usage = os.wait4(os.spawnvp(1, 'conclave', sys.argv[1:]), 0); "
        "print(usage.ru_maxrss); sys.exit(status != 0)"
    )
    command = [sys.executable, "-c", spawn, "conclave", "prepare", str(source)]
    start = time.perf_counter()
    printed = subprocess.check_output([*command, f"--tokenizer={tokenizer}", f"--output={output}"])
    return time.perf_counter() - start, int(printed.split()[-1]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tokenizer", type=Path, help="a folder with GPT-2's vocab.json and merges.txt"
    )
    parser.add_argument("texts", type=Path, nargs="+", help="UTF-8 files, repeated to make 100 MB")
    args = parser.parse_args()
    text = "".join(path.read_text() for path in args.texts)
    documents = [text[at : at + 5000] for at in range(0, len(text), 5000)]
    documents = (documents * (20_000 // len(documents) + 1))[:20_000]
    megabytes = sum(len(document.encode()) for document in documents) / 1e6

    os.environ["TIKTOKEN_CACHE_DIR"] = ""
    ranks = tiktoken.load.data_gym_to_mergeable_bpe_ranks(
        f"{args.tokenizer}/merges.txt", f"{args.tokenizer}/vocab.json"
    )
    peer = tiktoken.Encoding("gpt2", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
    threads = len(os.sched_getaffinity(0))

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lines = "".join(json.dumps({"text": document}) + "\n" for document in documents)
        (folder / "small.jsonl").write_text(lines)
        turns = []
        for turn in range(TURNS):
            start = time.perf_counter()
            encoded = peer.encode_ordinary_batch(documents, num_threads=threads)
            peer_seconds = time.perf_counter() - start
            output = folder / f"small-{turn}"
            turns.append((peer_seconds, *prepare(folder / "small.jsonl", args.tokenizer, output)))
        peer_seconds, seconds, memory = np.median(turns, axis=0)
        ours = [np.fromfile(shard, "<u2", offset=1024) for shard in sorted(output.glob("*.bin"))]
        if not np.array_equal(
            np.concatenate(ours), np.concatenate([[*ids, 50256] for ids in encoded])
        ):
            sys.exit("error: the ids differ from tiktoken's")
        print(f"tiktoken, from memory: {megabytes / peer_seconds:.1f} MB/s")
        print(
            f"prepare, from a file: {megabytes / seconds:.1f} MB/s, {peer_seconds / seconds:.1f}x"
        )

        with (folder / "large.jsonl").open("w") as large:
            large.writelines([lines] * 10)
        more_memory = prepare(folder / "large.jsonl", args.tokenizer, folder / "large")[1]
        print(f"peak memory: {memory:.0f} MB, and {more_memory:.0f} MB for ten times the input")
        (folder / "run.txt").write_text("a" * 10**7)
        seconds = prepare(folder / "run.txt", args.tokenizer, folder / "run")[0]
        print(f"10 MB of one letter: {seconds:.1f} s")


if __name__ == "__main__":
    main()
