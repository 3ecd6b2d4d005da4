"""Random conversations through the published templates of every family.

Each text is a word that appears nowhere else, so what is trained can be read off the tokens.
"""

import itertools
import json
import random
import re

import pytest
from chat_models import TEMPLATES, chat_models_in

WORD = r"w\d+w"


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return chat_models_in(tmp_path_factory.mktemp("models"))


class Writer:
    """Draws a conversation as the template's makers would write it, and as a data set might."""

    def __init__(self, form, seed):
        self.form, self.random, self.numbers = form, random.Random(seed), itertools.count()

    def word(self):
        return f"w{next(self.numbers)}w"

    def text(self):
        return self.word() + self.random.choice(["", " Zoë 🦆 ", "\n\n", " & <b> "]) + self.word()

    def chance(self, share):
        return self.random.random() < share

    def answer(self, calls, thinks):
        has_text = calls == 0 or (self.form.text_beside_calls and self.chance(0.5))
        return {
            "role": "assistant",
            "reasoning": self.text() if thinks and self.chance(0.6) else "",
            "content": self.text() if has_text else "",
            "calls": [(self.word(), {self.word(): self.word()}) for _ in range(calls)],
            "trained": self.chance(0.8),
        }

    def conversation(self, exchanges, plain=False):
        form = self.form
        messages = [{"role": "system", "content": self.text()}] * (form.system and self.chance(0.5))
        thinks, calls = (
            bool(can) and not plain and self.chance(0.6) for can in (form.reasoning, form.calls)
        )
        for _ in range(exchanges):
            messages.append({"role": "user", "content": self.text()})
            while calls and self.chance(0.4):
                count = self.random.randint(1, form.calls)
                messages.append(self.answer(count, thinks))
                messages += [{"role": "tool", "content": self.word()} for _ in range(count)]
                calls = not form.one_calling_message
            messages.append(self.answer(0, thinks))
        if self.chance(0.2):
            del messages[self.random.randrange(len(messages) // 2 + 1, len(messages) + 1) :]
        function = {"name": self.word(), "description": self.word(), "parameters": {}}
        return messages, [function] if form.tools and self.chance(0.5) else []

    def as_in_a_data_set(self, message):
        pick = self.random.choice
        if message["role"] != "assistant":
            parts = [{"type": "text", pick(["text", "value"]): message["content"]}]
            is_tool = message["role"] == "tool"
            return {
                "role": pick([str.lower, str.title])(message["role"]),
                "content": message["content"] if is_tool or self.chance(0.7) else parts,
            }
        calls = [
            {"name": name, "arguments": pick([arguments, json.dumps(arguments)])}
            for name, arguments in message["calls"]
        ]
        written = {"role": "assistant", "content": message["content"] or pick(["", None])}
        if len(calls) == 1 and self.chance(0.3):
            written["function_call"] = calls[0]
        elif calls or self.chance(0.3):
            written["tool_calls"] = [pick([c, {"type": "function", "function": c}]) for c in calls]
        written[pick(["reasoning_content", "thinking", "reasoning"])] = message["reasoning"] or None
        if not message["trained"] or self.chance(0.3):
            key, kind = pick(
                [("weight", int), ("loss_weight", float), ("loss", bool), ("train", bool)]
            )
            written[key] = kind(message["trained"])
        return written

    def row(self, messages, functions):
        tools = [self.random.choice([f, {"type": "function", "function": f}]) for f in functions]
        return {"messages": [self.as_in_a_data_set(m) for m in messages], "tools": tools}


def as_the_template_takes(form, messages):
    ids, result, waiting = itertools.count(100_000_001), [], []
    for message in messages:
        result.append(written := {"role": message["role"], "content": message["content"]})
        if message["role"] == "tool":
            written["tool_call_id"] = waiting.pop(0)
        if message.get("reasoning") and form.reasoning != "content":
            written[form.reasoning] = message["reasoning"]
        elif (
            message.get("reasoning")
            and form.keeps_reasoning
            and (message["content"] or form.text_beside_calls)
        ):
            written["content"] = (
                f"<think>\n{message['reasoning']}\n</think>\n\n{message['content']}"
            )
        for function, arguments in message.get("calls", []):
            waiting.append(str(next(ids)))
            given = json.dumps(arguments) if form.argument_text else arguments
            call = {"type": "function", "function": {"name": function, "arguments": given}}
            written.setdefault("tool_calls", []).append(call | {"id": waiting[-1]})
        if form.argument_text and not form.text_beside_calls and "tool_calls" in written:
            written["content"] = None
    return result


def words_of(answer):
    return re.findall(WORD, str([answer["reasoning"], answer["content"], answer["calls"]]))


def check(model, messages, functions, runs):
    form = model.form
    places = [i for i, message in enumerate(messages) if message.get("trained")]
    runs = sorted(runs, key=lambda run: min(int(w[1:-1]) for w in re.findall(WORD, run[1])))
    assert [re.findall(WORD, text) for _, text in runs] == [words_of(messages[i]) for i in places]
    for place, (before, text) in zip(places, runs, strict=True):
        answer = messages[place]
        end = form.ends[-1 if answer["calls"] else 0]
        assert text.endswith(end)
        assert not any(stop in text.removesuffix(end) for stop in form.ends)
        assert answer["content"] in text
        assert answer["reasoning"] in text
        assert not re.search(r"None|null|\\\"|\{'", text)

        history = as_the_template_takes(form, messages[:place])
        tools = [{"type": "function", "function": f} for f in functions] or None
        variables = {"tools": tools, "thinking": bool(answer["reasoning"])}
        variables |= {"enable_thinking": True} if answer["reasoning"] else {}
        prompt = model.theirs(history, add_generation_prompt=True, **variables)
        # Some prompts open the reasoning, which the template does not write for a plain answer.
        allowed = [prompt]
        if not answer["reasoning"]:
            allowed.append(prompt.rstrip("\n").removesuffix("<think>"))
            allowed.append(re.sub("<think>$", "</think>", prompt))
            variables["enable_thinking"] = False
            allowed.append(model.theirs(history, add_generation_prompt=True, **variables))
        assert before in allowed
        if prompt.rstrip().endswith("<think>"):
            assert "<think>" not in text


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_is_trained_once_whole_and_to_its_end(chat_model, name):
    model, writer = chat_model(name), Writer(TEMPLATES[name], name)
    drawn = [writer.conversation(writer.random.randint(1, 4)) for _ in range(30)]
    drawn += [writer.conversation(14, plain) for plain in (True, False)]
    found = model.answers(*(writer.row(*conversation) for conversation in drawn))
    for (messages, functions), runs in zip(drawn, found, strict=True):
        check(model, messages, functions, runs)
