"""Usage: recent.py make|load JOBS, for test_recent_families.py, in the newest transformers.

Small random models of the families whose reference that is. `make` saves each in the folder JOBS,
with what transformers does with it. `load` prints the logits of some exports and adapters.
"""

import copy
import json
import random
import string
import sys
from pathlib import Path

import torch
import transformers
from published import COMMON, STEERED, WIDE, YARN
from torch.nn import functional

LENGTH = 70  # more than a chunk of the scans
PROMPT = "TheQuickBrownFox"
IDS = random.Random(1).choices(range(256), k=24 * LENGTH + 1)

ROPE = {"rope_type": "default", "rope_theta": 70.0}
DELTA = {
    "num_hidden_layers": 4,
    "full_attention_interval": 3,
    "head_dim": 10,
    "attention_bias": True,
    "rope_parameters": ROPE | {"partial_rotary_factor": 0.6},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 7,
    "linear_conv_kernel_dim": 3,
}
WIDE_DELTA = {
    "head_dim": 32,
    "attention_bias": False,
    "rope_parameters": ROPE | {"partial_rotary_factor": 0.25},
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
}
QWEN_EXPERTS = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 11,
    "shared_expert_intermediate_size": 17,
}
GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "head_dim": 10,
    "global_head_dim": 12,
    "sliding_window": 5,
    "attention_bias": True,
    "final_logit_softcapping": 2.5,
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        "sliding_attention": ROPE,
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.5,
            "rope_theta": 300.0,
        },
    },
}
WIDE_GEMMA = {"head_dim": 16, "global_head_dim": 32, "attention_bias": False}
GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 11,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
NEMOTRON = {
    "head_dim": 10,
    "layer_norm_epsilon": 1e-3,
    "mamba_num_heads": 6,
    "mamba_head_dim": 5,
    "n_groups": 2,
    "ssm_state_size": 7,
    "conv_kernel": 3,
    "use_bias": True,
}
WIDE_NEMOTRON = {"head_dim": 16, "mamba_head_dim": 16, "ssm_state_size": 16, "use_bias": False}
GRANITE = {
    "attention_bias": True,
    "embedding_multiplier": 1.3,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "attention_multiplier": 0.3,
    "rope_parameters": ROPE,
}
GRANITE_HYBRID = GRANITE | {
    "layer_types": ["mamba", "attention", "mamba"],
    "mamba_n_heads": 12,
    "mamba_n_groups": 3,
    "mamba_expand": 3,
    "mamba_d_state": 7,
    "mamba_d_conv": 3,
    "mamba_proj_bias": True,
    "shared_intermediate_size": 17,
}
WIDE_GRANITE = {
    "mamba_n_heads": 8,
    "mamba_n_groups": 2,
    "mamba_expand": 2,
    "mamba_d_state": 16,
    "mamba_proj_bias": False,
}
LATENT = STEERED | {
    "num_key_value_heads": 6,
    "q_lora_rank": 13,
    "kv_lora_rank": 9,
    "qk_nope_head_dim": 5,
    "qk_rope_head_dim": 6,
    "v_head_dim": 7,
    "rope_parameters": ROPE,
}

# By name: the model_type, settings with odd sizes and no defaults, and the changes to them that
# llama.cpp needs.
FAMILIES = {
    "qwen3_5_moe_text": ("qwen3_5_moe_text", DELTA | QWEN_EXPERTS, WIDE_DELTA),
    "qwen3_5_text": ("qwen3_5_text", DELTA | {"tie_word_embeddings": True}, WIDE_DELTA),
    "qwen3_next": (
        "qwen3_next",
        DELTA | QWEN_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
        WIDE_DELTA | {"mlp_only_layers": [], "norm_topk_prob": True},
    ),
    "gemma4_text": ("gemma4_text", GEMMA | GEMMA_EXPERTS, WIDE_GEMMA),
    "gemma4_text_dense": ("gemma4_text", GEMMA | {"tie_word_embeddings": False}, WIDE_GEMMA),
    "nemotron_h": (
        "nemotron_h",
        NEMOTRON
        | STEERED
        | {
            "hybrid_override_pattern": "ME*-ME",
            "n_shared_experts": 1,
            "moe_shared_expert_intermediate_size": 17,
            "moe_latent_size": 14,
        },
        WIDE_NEMOTRON | {"hybrid_override_pattern": "ME*EME"},
    ),
    "nemotron_h_dense": (
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "M-*M-", "use_conv_bias": False},
        WIDE_NEMOTRON | {"use_conv_bias": True},
    ),
    "granitemoehybrid": (
        "granitemoehybrid",
        GRANITE_HYBRID | {"num_local_experts": 7, "num_experts_per_tok": 3},
        WIDE_GRANITE,
    ),
    "granitemoehybrid_dense": (
        "granitemoehybrid",
        GRANITE_HYBRID | {"num_local_experts": 0, "position_embedding_type": "rope"},
        WIDE_GRANITE,
    ),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        LATENT | {"mlp_layer_types": ["sparse", "dense", "sparse"]},
        {"mlp_layer_types": None, "num_key_value_heads": 4, "qk_rope_head_dim": 8},
    ),
    "minimax_m2": (
        "minimax_m2",
        {
            "num_local_experts": 7,
            "num_experts_per_tok": 3,
            "head_dim": 10,
            "rotary_dim": 6,
            "rope_parameters": ROPE,
        },
        {"head_dim": 16, "rotary_dim": 8},
    ),
    "qwen2": (
        "qwen2",
        {
            "use_sliding_window": True,
            "sliding_window": 4,
            "max_window_layers": 1,
            "rope_parameters": ROPE | YARN,
        },
        {"use_sliding_window": False, "rope_parameters": ROPE},
    ),
    "mistral": (
        "mistral",
        {"head_dim": 10, "sliding_window": 6, "rope_parameters": ROPE},
        {"head_dim": 32, "sliding_window": None},
    ),
    "granite": ("granite", GRANITE | {"mlp_bias": True}, {}),
}

TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
QWEN_TOWER |= {"out_hidden_size": 36, "patch_size": 2, "num_position_embeddings": 4}
GEMMA_TOWER = TOWER | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
GEMMA_TOWER |= {"patch_size": 2, "position_embedding_size": 4}
# By model_type: the text model's model_type and settings, and the tower's.
WRAPPERS = {
    "qwen3_5_moe": (*FAMILIES["qwen3_5_moe_text"][:2], QWEN_TOWER),
    "qwen3_5": (*FAMILIES["qwen3_5_text"][:2], QWEN_TOWER),
    "gemma4": (*FAMILIES["gemma4_text"][:2], GEMMA_TOWER),
    "kimi_k25": ("kimi_k2", LATENT, TOWER | {"num_attention_heads": 2, "pos_emb_height": 2}),
}
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


def auto_class(config):
    if config.model_type in WRAPPERS:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def random_model(model_type, settings):
    """Every weight is random, and large enough to matter."""
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    model = auto_class(config).from_config(config, **EAGER)
    for name, tensor in model.state_dict().items():
        is_centered = "Qwen3" in type(model).__name__ and "linear_attn.norm" not in name
        is_scale = name.endswith(("scale", "scalar", ".D")) or (
            tensor.dim() == 1 and "norm" in name
        )
        if name.endswith("A_log"):  # some heads remember for longer than a chunk
            tensor.uniform_(-5, 1)
        elif is_scale and not is_centered:
            tensor.uniform_(0.5, 1.5)
        else:
            tensor.normal_(0, 0.5 if "conv1d" in name else 0.15)
    return model.eval()


def train(model):
    """Each step's loss and gradient norm, and then some logits."""
    rows = torch.tensor(IDS).unfold(0, LENGTH + 1, LENGTH)
    optimizer = torch.optim.AdamW(model.parameters(), 0.002, (0.9, 0.95), 1e-3, weight_decay=0)
    steps = []
    for batch in rows.split(6):
        logits = model(batch[:, :-1], use_cache=False).logits
        loss = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        steps += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        optimizer.step()
        optimizer.zero_grad()
    return {"steps": steps, "logits": logits_of(model, IDS[:LENGTH]), "class": type(model).__name__}


def logits_of(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0].tolist()


@torch.no_grad()
def write_letters(model):
    """Has the model write only letters, and returns its greedy text."""
    letters = torch.tensor([chr(token) in string.ascii_letters for token in range(257)])
    model.lm_head.weight[~letters] = 0
    if model.config.tie_word_embeddings:  # or it would only repeat its last token
        model.model.norm.weight[::2] -= 2
    ids = list(PROMPT.encode())
    for _ in range(24):
        ids.append(torch.tensor(logits_of(model, ids)[-1]).argmax().item())
    return bytes(ids[len(PROMPT) :]).decode()


def make(folder):
    common = COMMON | {"max_position_embeddings": LENGTH}
    models = {}
    for name, (model_type, settings, changes) in FAMILIES.items():
        models[name] = random_model(model_type, common | settings)
        writer = random_model(model_type, common | WIDE | settings | changes)
        (folder / f"{name}.txt").write_text(write_letters(writer))
        writer.save_pretrained(folder / f"{name}-writer")
    for name, (model_type, settings, tower) in WRAPPERS.items():
        text = common | settings | {"model_type": model_type, "pad_token_id": 256}
        tied = settings.get("tie_word_embeddings", name == "gemma4")
        whole = {"text_config": text, "vision_config": tower, "tie_word_embeddings": tied}
        models[name] = random_model(name, whole)
    for name, model in models.items():
        model.save_pretrained(folder / name)
        (folder / f"{name}.json").write_text(json.dumps(train(model)))


@torch.no_grad()
def load(job):
    import peft

    model, report = auto_class(
        transformers.AutoConfig.from_pretrained(job["model"])
    ).from_pretrained(job["model"], output_loading_info=True, **EAGER)
    remarks, name = [str(keys) for keys in report.values() if keys], type(model).__name__
    if "adapter" in job:
        model = peft.PeftModel(model, peft.PeftConfig.from_pretrained(job["adapter"]))
        report = model.load_adapter(job["adapter"], "default")
        remarks += report.missing_keys + report.unexpected_keys
    return {"logits": logits_of(model.eval(), job["ids"]), "remarks": remarks, "class": name}


if __name__ == "__main__":
    if sys.argv[1] == "make":
        make(Path(sys.argv[2]))
    else:
        print(json.dumps({name: load(job) for name, job in json.loads(sys.argv[2]).items()}))
