"""A small published model with a chat template, and conversations for it."""

import json
import random
import shutil

import torch
from conftest import conclave
from published import USUAL, WIDE, make_published
from torch.nn import functional

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
END = 256


def loss_of_rows(model, rows):
    """The mean over all trained tokens, with each row run by itself."""
    losses = []
    for ids, trained in rows:
        ids = torch.tensor(ids)
        own = functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
        losses.append(own[torch.tensor(trained[1:]).bool()])
    return torch.cat(losses).mean()


class Chats:
    length = 64

    def __init__(self, project):
        self.project, self.model = project, project.folder / "hf"
        self.file = project.folder / "chats.jsonl"
        self.plain_config = shutil.copy(project.config, project.folder / "plain.yaml")
        draw = random.Random(1)

        def words():
            return "".join(draw.choices("abcdef ", k=draw.randint(1, 9))) + "."

        self.write([self.row(*(words() for _ in range(draw.choice([2, 4])))) for _ in range(40)])
        project.config.write_text(
            f"data: {{train: {self.file}, shuffle: false, validation_fraction: 0}}\n"
            "model: {dropout: 0}\nmoe: {balance_loss: none, bias_rate: 0}\n"
            "parallel: {device: cpu}\n"
            f"train: {{batch_size: 4, micro_batch_size: 1, log_every: 1, "
            f"init_from: {self.model}}}\n"
            "optimizer: {lr: 0.003, warmup_steps: 0, schedule: constant, "
            "weight_decay: 0, eps: 1e-5}\n"
        )
        self.train, self.refusal = project.train, project.refusal

    @staticmethod
    def row(*texts):
        roles = ["user", "assistant"]
        return {"messages": [{"role": roles[i % 2], "content": t} for i, t in enumerate(texts)]}

    def write(self, rows):
        self.rows = rows
        self.file.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def make_model(self, family, usual=False, opening="", **changes):
        """Its tokenizer has a token for each byte, and <|endoftext|>."""
        plain = self.project.folder / "without-tokenizer"
        settings = WIDE | USUAL[family] if usual else None
        model = make_published(
            family, plain, settings, max_position_embeddings=self.length, **changes
        )
        conclave("export", plain, "--format", "hf", "--output", self.model)
        file = self.model / "tokenizer.json"
        tokenizer = json.loads(file.read_text())
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        tokenizer["added_tokens"] = [
            {"id": END, "content": "<|endoftext|>", "special": True} | flags
        ]
        # Conclave's own byte tokenizer would take <|endoftext|> for text.
        file.write_text(json.dumps(tokenizer | {"normalizer": {"type": "NFC"}}))
        settings = {"eos_token": "<|endoftext|>", "tokenizer_class": "PreTrainedTokenizerFast"}
        (self.model / "tokenizer_config.json").write_text(json.dumps(settings))
        (self.model / "chat_template.jinja").write_text(opening + TEMPLATE)
        return model

    def tokens(self):
        """Each row's ids, and which of them are trained."""
        found = []
        for row in self.rows:
            ids, trained = [], []
            for message in row["messages"]:
                text = [*message["content"].encode(), END]
                ids += [*f"{message['role'][0]}:".encode(), *text]
                trained += [0, 0] + [int(message["role"] == "assistant")] * len(text)
            found.append((ids, trained))
        return found

    def fill(self, rows, packing):
        """The sequences of an epoch that is not shuffled."""
        sequences, room = [], 0
        for row in rows:
            if not packing or len(row[0]) - 1 > room:
                sequences.append([])
                room = self.length
            sequences[-1].append(row)
            room -= len(row[0]) - 1
        return sequences
