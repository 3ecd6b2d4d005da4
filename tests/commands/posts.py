"""Small models, rows and reward programs for the tests of answers and of post-training."""

import json
import random
import shlex
import sys

from conversations import Chats

# A reward with many values, which keeps what it is given.
LETTERS = """
with open(sys.argv[1], "a") as log:
    for line in sys.stdin:
        print(line, end="", file=log, flush=True)
        row = json.loads(line)
        ids = row["completion_ids"]
        ids += [256] * (len(ids) < int(sys.argv[2]))
        print(sum(97 <= token < 123 for token in ids) / len(ids))
"""
MAX_TOKENS = 7


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(text):
    return [json.loads(line) for line in text.splitlines()]


def program(folder, source, *arguments, name="reward"):
    file = folder / f"{name}.py"
    file.write_text("import json, sys, time\n" + source)
    return "command:" + shlex.join([sys.executable, str(file), *map(str, arguments)])


def user(text):
    return [{"role": "user", "content": text}]


def assistant(text):
    return [{"role": "assistant", "content": text}]


class Posts(Chats):
    """A published model with a template, and data for each objective."""

    def __init__(self, project, family="qwen3_moe", **changes):
        super().__init__(project)
        self.folder = project.folder
        self.reference = self.make_model(family, **changes)
        draw = random.Random(2)

        def words():
            return "".join(draw.choices("abcdef ", k=draw.randint(1, 9))) + "."

        self.pairs = [
            {"prompt": user(words()), "chosen": assistant(words()), "rejected": assistant(words())}
            for _ in range(24)
        ]
        self.prompts = [{"prompt": pair["prompt"]} for pair in self.pairs]
        self.scored = self.folder / "scored.jsonl"
        self.options = {
            "dpo": [
                "train.objective=dpo",
                f"data.train={write_rows(self.folder / 'pairs.jsonl', self.pairs)}",
            ],
            "grpo": [
                "train.objective=grpo",
                f"data.train={write_rows(self.folder / 'prompts.jsonl', self.prompts)}",
                "grpo.samples=3",
                f"grpo.max_tokens={MAX_TOKENS}",
                f"grpo.reward={program(self.folder, LETTERS, self.scored, MAX_TOKENS)}",
            ],
        }

    def make_teacher(self, family="llama", **changes):
        """It has the student's tokenizer."""
        student, self.model = self.model, self.folder / "teacher"
        (self.folder / "without-tokenizer").rename(self.folder / "student-without-tokenizer")
        self.make_model(family, **changes)
        teacher, self.model = self.model, student
        self.options["distill"] = ["train.objective=distill", f"distill.teacher={teacher}"]
        self.options["on_policy"] = [
            *self.options["distill"],
            "distill.on_policy=true",
            f"distill.max_tokens={MAX_TOKENS}",
        ]
        return teacher
