"""Compares a published model's quantised forms with bf16, and prints a Markdown table.

The loss is on the start of a text, by default this manual. Memory is the peak resident size of
`eval`. The LoRA runs take turns, and each one's first step is left out.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from lora import ROOT, run, time_conclave

FORMATS = ("bf16", "q8_0", "q4_k")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=4, help="timed steps in a turn")
    parser.add_argument("--rounds", type=int, default=2, help="turns of each format")
    args = parser.parse_args()
    pages = [args.text] if args.text else sorted(ROOT.glob("docs/*.md"))
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        text.write_text("".join(page.read_text() for page in pages)[:40_000])
        command = [
            "conclave",
            "eval",
            args.model,
            f"--data={text}",
            "--context-length=512",
            "--json",
        ]
        command += ["--precision=bf16", "--device=cpu"]
        evaluated = [run([*command, f"--quantize={form}"], {}) for form in FORMATS]
        rounds = [
            [time_conclave(args, text, f"lora.base_format={form}")[0] for form in FORMATS]
            for _ in range(args.rounds)
        ]
    print("| Base | Loss | `eval`, GiB | LoRA's speed | LoRA, GiB |\n" + "| --- " * 5 + "|")
    for i, (result, peak) in enumerate(evaluated):
        change = result["loss"] / evaluated[0][0]["loss"] - 1
        speed = statistics.median(turns[i].speed / turns[0].speed for turns in rounds)
        print(
            f"| `{FORMATS[i]}` | {result['loss']:.3f} ({change:+.1%}) | {peak / 2**30:.2f} |"
            f" {speed:.0%} | {rounds[0][i].peak_bytes / 2**30:.1f} |"
        )


if __name__ == "__main__":
    main()
