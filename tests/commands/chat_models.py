"""Models with published chat templates, and what `inspect` says is trained."""

import datetime
import functools
import itertools
import json
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import transformers
from conftest import command_line, refusal, result_of
from huggingface_hub import try_to_load_from_cache
from published import UNREACHABLE
from test_export import make_foreign
from test_tokenizers import make_tokenizer, save

DATE = "2024-02-29"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ADDED = r'<\|\w+\|?>|<\w+\|>|<\|"\|>|'
ADDED += r"<｜[\w▁]+｜>|</?(?:think|tool_call|tool_response|s)>|\[/?[A-Z_]{9,}\]"  # noqa: RUF001


@functools.cache
def published_files(name):
    """The folder of a model's settings and tokenizer. Skips only if the Hub cannot be reached."""
    online = {key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"}
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        print('{"prompt": "a", "completion": "b"}', file=file, flush=True)
        arguments = command_line("inspect", file.name, "--model", name)
        done = subprocess.run(arguments, env=online, capture_output=True, text=True, timeout=300)
    if re.search(UNREACHABLE, done.stderr):
        pytest.skip(f"the Hub cannot be reached: {done.stderr.splitlines()[-1]}")
    assert done.returncode == 0, done.stderr
    return Path(try_to_load_from_cache(name, "tokenizer_config.json")).parent


def published_template(name):
    if name == "granite":
        settings = published_files(GRANITE) / "tokenizer_config.json"
        return json.loads(settings.read_text())["chat_template"]
    folder = Path(os.environ["PYTHON_EXTRAS"]) / "trl/trl/chat_templates"
    return (folder / f"{name}.jinja").read_text()


@dataclass(frozen=True)
class Template:
    """What a model's documentation and its template's source say of it."""

    ends: tuple  # the token that ends an answer, and then any other that ends a call
    calls: int = 0  # the most in one message
    tools: bool = False
    text_beside_calls: bool = True
    one_calling_message: bool = False  # it garbles the second
    argument_text: bool = False
    reasoning: str | None = None  # the field for it, or "content"
    keeps_reasoning: bool = False  # in the content of earlier answers
    system: bool = True


CHATML = ("<|im_end|>",)
QWEN3 = Template(CHATML, calls=3, tools=True, reasoning="reasoning_content")
GLM = Template(("<|user|>", "<|observation|>"), calls=3, tools=True, reasoning="reasoning_content")
GEMMA = Template(
    ("<turn|>", "<|tool_response>"),
    calls=3,
    tools=True,
    text_beside_calls=False,
    reasoning="reasoning_content",
)
LLAMA = Template(("<|eot_id|>",), calls=1, tools=True, text_beside_calls=False)
DEEPSEEK = {"ends": ("<｜end▁of▁sentence｜>",), "argument_text": True, "reasoning": "content"}  # noqa: RUF001
EARLY_DEEPSEEK = Template(**DEEPSEEK, calls=2, text_beside_calls=False, one_calling_message=True)

# By their names in TRL's package, which lacks Granite's and OLMoE's. OLMo 3's stands in for that.
TEMPLATES = {
    "granite": Template(("<|end_of_text|>",), tools=True),
    "llama3": Template(("<|eot_id|>",)),
    "llama3_1": LLAMA,
    "llama3_2": LLAMA,
    "smollm2": Template(CHATML),
    "tinyllama": Template(("</s>",)),
    "mistral": Template(("</s>",)),
    "mistral_v2": Template(("</s>",)),
    "mistral_v3": Template(("</s>",), system=False),
    "mistral_7b_v0_3": Template(("</s>",), calls=3, tools=True, text_beside_calls=False),
    "olmo3_instruct": Template(CHATML),
    "qwen2": Template(CHATML),
    "qwen2_5": Template(CHATML, calls=3, tools=True),
    "qwen3": QWEN3,
    "qwen3_v2": QWEN3,
    "qwen3_thinking_2507": QWEN3,
    "qwen3_instruct_2507": Template(CHATML, calls=3, tools=True),
    "qwen3_coder": Template(CHATML, calls=3, tools=True),
    "qwen3_5_think": QWEN3,
    "qwen3_5_nothink": QWEN3,
    "qwen3_6": QWEN3,
    "qwen3_8": QWEN3,
    "qwen3_coder_next": Template(CHATML, calls=3, tools=True),
    "nemotron_3_nano": QWEN3,
    "nemotron_3_super": QWEN3,
    "gemma4_v5": GEMMA,
    "gemma4_v10": GEMMA,
    "mistral_nemo": Template(("</s>",), calls=3, tools=True, text_beside_calls=False),
    "glm4moe": GLM,
    "glm4_7": GLM,
    "deepseek_r1_distill": EARLY_DEEPSEEK,
    "deepseekv3": Template(**DEEPSEEK, calls=3, one_calling_message=True),
    "deepseekv3_v2": Template(**DEEPSEEK, calls=3),
    "deepseekv3_v3": replace(EARLY_DEEPSEEK, keeps_reasoning=True),
    "deepseekv3_v4": Template(**DEEPSEEK, calls=3, keeps_reasoning=True),
    "deepseekv3_v5": Template(**DEEPSEEK, calls=3),
    "gptoss": Template(
        ("<|return|>", "<|call|>"),
        calls=1,
        tools=True,
        text_beside_calls=False,
        reasoning="thinking",
    ),
}


class ChatModel:
    """A tiny model with a published template. Its tokens are bytes, and that template's markup."""

    def __init__(self, weights, folder, name):
        self.form, self.source = TEMPLATES[name], published_template(name)
        self.folder, self.file = shutil.copytree(weights, folder / name), folder / f"{name}.jsonl"
        thinks = ["<think>", "</think>"] if self.form.reasoning == "content" else []
        added = {*re.findall(ADDED, self.source), *self.form.ends, *thinks, "<s>", "<new>"}
        self.tokenizer = make_tokenizer(special=sorted(added))
        stops = [self.tokenizer.token_to_id(end) for end in self.form.ends]
        self.named = {"bos_token": "<s>", "eos_token": self.form.ends[0]}
        config = self.named | {"chat_template": self.source}
        save(
            self.tokenizer,
            self.folder,
            tokenizer_config=config,
            generation_config={"eos_token_id": stops},
        )

    def theirs(self, messages, **variables):
        """transformers' rendering."""
        from_the_date = {"strftime_now": datetime.date.fromisoformat(DATE).strftime}
        (text,), _ = transformers.utils.chat_template_utils.render_jinja_template(
            [messages], chat_template=self.source, **self.named, **from_the_date, **variables
        )
        return text

    def arguments(self, rows):
        self.file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return ["inspect", self.file, "--model", self.folder, "--date", DATE]

    def examples(self, *rows):
        """Each row's examples."""
        found = result_of(*self.arguments(rows), "--rows", len(rows))["rows"]
        return [list(group) for _, group in itertools.groupby(found, lambda e: e["where"])]

    def answers(self, *rows):
        """For each row, each run of trained tokens and the text before it."""
        return [[run for e in row for run in self.runs(e)] for row in self.examples(*rows)]

    def runs(self, example):
        before, pairs = "", zip(example["tokens"], example["trained"], strict=True)
        for is_trained, run in itertools.groupby(pairs, key=lambda pair: pair[1]):
            text = self.tokenizer.decode([token for token, _ in run], skip_special_tokens=False)
            if is_trained:
                yield before, text
            before += text

    def trained(self, row):
        return [text for _, text in self.answers(row)[0]]

    def refusal(self, row):
        return refusal(*self.arguments([row]))


def chat_models_in(folder):
    """A function from a template's name to its model."""
    make_foreign(folder / "weights", vocab_size=320)
    return functools.cache(functools.partial(ChatModel, folder / "weights", folder))
