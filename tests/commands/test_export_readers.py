"""Every family's merged export and adapter, in the programs that people load them with."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from conftest import Project, conclave, refusal
from conversations import Chats
from published import UNUSUAL
from readers import run_in
from safetensors.torch import load_file
from test_export import export, greedy, load, run_llama

END_OF_TURN = 257
PROMPT = "u:ab<|end|>a:"
OWN = "conclave"  # the family with modeling_conclave.py
FAMILIES = [*UNUSUAL, OWN]
HAVE_EXPERTS = [family for family in UNUSUAL if family not in ("llama", "qwen3")]


def make_base(chats, family, **options):
    """A base model: its template ends turns with a token at which it does not stop."""
    chats.make_model("qwen3_moe" if family == OWN else family, vocab_size=258, **options)
    tokenizer = json.loads((chats.model / "tokenizer.json").read_text())
    tokenizer["added_tokens"] += [tokenizer["added_tokens"][0] | {"id": 257, "content": "<|end|>"}]
    (chats.model / "tokenizer.json").write_text(json.dumps(tokenizer))
    template = chats.model / "chat_template.jinja"
    template.write_text(template.read_text().replace("<|endoftext|>", "<|end|>"))
    if family == OWN:
        copy = chats.project.folder / "own"
        chats.model = export(chats.model, copy, "--family", OWN)


def tune(chats):
    chats.write([chats.row(question, "ok") for question in ["ab", "ba", "c", "abc"]])
    options = ["lora.rank=4", "lora.alpha=8", "train.steps=50", "optimizer.lr=0.02"]
    options += ["train.micro_batch_size=4", "train.precision=fp32", "train.log_every=50"]
    return chats.train("run", *options, f"train.init_from={chats.model}")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    found = {}
    for family in FAMILIES:
        chats = Chats(Project(tmp_path_factory.mktemp(family)))
        # transformers 4 puts this family's window on other layers than 5 does.
        make_base(chats, family, **({"use_sliding_window": False} if family == "qwen2_moe" else {}))
        run, folder = tune(chats), chats.project.folder
        ours = greedy(run, PROMPT, 2)
        said = conclave("chat", run, "--temperature", 0, "--json", input="ab\n").stdout
        found[family] = SimpleNamespace(
            run=run,
            base=chats.model,
            folder=folder,
            ids=[*b"u:ab", END_OF_TURN, *b"a:", *ours["tokens"][:-1]],
            logits=torch.tensor(ours["logits"]),
            chat=json.loads(said),
            merged=export(run, folder / "merged"),
            newest=export(run, folder / "adapter", kind="peft"),
            oldest=export(run, folder / "older", "--reader", "transformers4", kind="peft"),
        )
    return found


@pytest.fixture(scope="module", params=["oldest", "newest"])
def loaded(request, tuned):
    version, jobs = request.param, {}
    for family, own in tuned.items():
        job = {"question": "ab", "ids": own.ids, "model": str(own.base)}
        jobs[f"{family} merged"] = job | {"model": str(own.merged)}
        jobs[f"{family} adapter"] = job | {"adapter": str(getattr(own, version))}
        other = own.newest if version == "oldest" else own.oldest
        jobs[f"{family} other"] = job | {"adapter": str(other)}
    results = json.loads(run_in(version, "in_peft.py", json.dumps(jobs)))
    numbers = tuple(map(int, results["version"].split(".")[:2]))
    assert numbers == (4, 57) if version == "oldest" else numbers >= (5, 27)
    return results


def assert_gives_the_logits(logits, own):
    torch.testing.assert_close(logits[-len(own.logits) :], own.logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("form", ["merged", "adapter"])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_gives_the_runs_logits_and_stops_where_chat_does(tuned, loaded, family, form):
    own, theirs = tuned[family], loaded[f"{family} {form}"]
    assert theirs.get("error", theirs.get("remarks")) == []
    assert_gives_the_logits(torch.tensor(theirs["logits"]), own)
    assert (own.chat["text"], own.chat["ended"]) == ("ok", True)
    assert theirs["answer"] == [*b"ok", END_OF_TURN]


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_for_another_transformers_is_right_or_an_error(tuned, loaded, family):
    theirs = loaded[f"{family} other"]
    if "error" in theirs:
        assert re.search("is not supported|size mismatch", theirs["error"])
    else:
        assert_gives_the_logits(torch.tensor(theirs["logits"]), tuned[family])


def test_llama_cpp_stops_at_the_trained_end_of_turn(project):
    chats = Chats(project)
    make_base(chats, "mixtral", usual=True)
    stops = {"eos_token_id": [256, 1, 2, 3]}  # more than GGUF has room for
    (chats.model / "generation_config.json").write_text(json.dumps(stops))
    file = export(tune(chats), project.folder / "m.gguf", kind="gguf")
    options = ["-m", file, "-p", PROMPT, "-n", 12, "--temp", 0, "-no-cnv", "-t", 1]
    assert "ok [end of text]" in run_llama("llama-completion", *options)


# Neither server runs without a GPU. What follows restates the rules of their loaders: vLLM 0.36's
# lora/{lora_model,utils,model_manager}.py, and SGLang 1.0.1's srt/lora/{lora,mem_pool,utils}.py.
ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
SGLANG_TARGETS = dict.fromkeys(["q_proj", "k_proj", "v_proj"], "qkv_proj") | {
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
    "q_a_proj": "fused_qkv_a_proj_with_mqa",
    "kv_a_proj_with_mqa": "fused_qkv_a_proj_with_mqa",
    **{name: name for name in ("o_proj", "down_proj", "q_b_proj", "kv_b_proj")},
}


def read_as_a_server(folder):
    """Its settings, and what it adds to each module."""
    settings = json.loads((folder / "adapter_config.json").read_text())
    tensors, added = load_file(folder / "adapter_model.safetensors"), {}
    for name, a in tensors.items():
        module, factor = re.fullmatch(
            r"base_model\.model\.(.+)\.lora_([AB])\.weight", name
        ).groups()
        if factor == "A":
            assert len(a) == settings["r"]
            b = tensors[name.replace("lora_A", "lora_B")]
            added[module] = b @ a * settings["lora_alpha"] / settings["r"]
    assert len(tensors) == 2 * len(added)
    return settings, added


def add_to(model, module, change):
    expert = re.fullmatch(r"model\.layers\.(\d+)\.\w+\.experts\.(\d+)\.(\w+)", module)
    if not expert:
        model.get_submodule(module).weight += change
        return
    layer, role = model.model.layers[int(expert[1])], ROLES.get(expert[3], expert[3])
    if hasattr(layer, "mlp"):
        up, down = layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj
    else:
        up, down = (
            getattr(layer.block_sparse_moe, f"{s}_linear").weight for s in ("input", "output")
        )
    up, down = up[int(expert[2])], down[int(expert[2])]
    is_gpt_oss = model.config.model_type == "gpt_oss"
    halves = (up.T[::2], up.T[1::2], down.T) if is_gpt_oss else (*up.chunk(2), down)
    halves[["gate_proj", "up_proj", "down_proj"].index(role)].add_(change)


@pytest.mark.parametrize("family", UNUSUAL)
@torch.no_grad()
def test_the_servers_get_names_and_shapes_that_they_read_whole(tuned, family):
    own = tuned[family]
    vllm, sglang = (
        export(own.run, own.folder / s, "--reader", s, kind="peft") for s in ("vllm", "sglang")
    )
    # vLLM has gpt-oss's experts stacked, as PEFT does.
    same = own.newest if family == "gpt_oss" else sglang
    assert len({(f / "adapter_model.safetensors").read_bytes() for f in (vllm, same)}) == 1
    settings, added = read_as_a_server(sglang)
    assert "target_parameters" not in settings
    targets = {SGLANG_TARGETS[name] for name in settings["target_modules"]}
    leaves = {name.rsplit(".", 1)[1] for name in added}
    assert {SGLANG_TARGETS[ROLES.get(leaf, leaf)] for leaf in leaves} == targets

    block = "block_sparse_moe" if family in ("mixtral", "granitemoe") else "mlp"
    names = "|".join(ROLES if family == "mixtral" else ROLES.values())
    experts = [name for name in added if ".experts" in name]
    assert all(re.fullmatch(rf"model.layers.\d.{block}.experts.\d+.({names})", n) for n in experts)
    assert bool(experts) == (family in HAVE_EXPERTS) and len(experts) % 3 == 0

    model = load(own.base, attn_implementation="eager", experts_implementation="eager")
    for module, change in added.items():
        add_to(model, module, change)
    assert_gives_the_logits(model(torch.tensor([own.ids])).logits[0], own)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_form_of_an_adapter_is_a_model(tuned, family):
    own = tuned[family]
    for adapter in (own.newest, own.oldest):
        assert_gives_the_logits(torch.tensor(greedy(adapter, PROMPT, 2)["logits"]), own)


def test_what_a_server_would_skip_is_refused(tuned):
    output = ["--format", "peft", "--reader", "sglang", "--output", tuned[OWN].folder / "no"]
    assert "no class for this model" in refusal("export", tuned[OWN].run, *output)
    chats = Chats(Project(tuned["llama"].folder))
    run = chats.train("rows", "lora.rank=2", "lora.tokens=[257]", "train.steps=1")
    assert re.search("lora.tokens.*--format hf", refusal("export", run, *output))
    assert "--reader is for" in refusal("export", run, *output[2:], "--format", "hf")
