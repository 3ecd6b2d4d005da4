"""Lets reward functions that were written for TRL's GRPOTrainer score Conclave's completions.

    grpo.reward="command:python THIS_FILE rewards.py FUNCTION..."

The functions' results are summed, and None counts as 0. Each gets one completion at a time.
"""

import asyncio
import inspect
import json
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def arguments_for(row: dict[str, Any]) -> dict[str, Any]:
    """TRL passes messages if the prompt is messages, and texts if it is a text."""
    text = row.pop("completion")
    prompt = row.pop("prompt", None)
    if prompt is None and row.get("messages"):
        prompt = row["messages"][: -1 if row["messages"][-1]["role"] == "assistant" else None]
    if prompt is None:
        asked = (row.get(key) for key in ("instruction", "question", "problem", "query", "input"))
        prompt = [{"role": "user", "content": next(filter(None, asked), "")}]
    completion = text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
    columns = row | {"prompts": prompt, "completions": completion}
    return {name: [value] for name, value in columns.items()} | {"trainer_state": None}


async def reward_of(function: Callable[..., Any], arguments: dict[str, Any]) -> float:
    result = function(**arguments)
    (reward,) = await result if inspect.isawaitable(result) else result
    return 0.0 if reward is None else float(reward)


async def main(file: str, *names: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # whatever the functions print is no reward
    sys.path.insert(0, str(Path(file).resolve().parent))
    module = runpy.run_path(file)
    functions = [module[name] for name in names]
    for line in sys.stdin:
        arguments = arguments_for(json.loads(line))
        rewards = [await reward_of(function, arguments) for function in functions]
        print(sum(rewards), file=answers, flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))
