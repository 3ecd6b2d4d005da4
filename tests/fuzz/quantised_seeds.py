"""Writes the smallest models in each publisher's quantisation, and a tiktoken file, as seeds."""

import base64
import json
from pathlib import Path

import torch
from safetensors.torch import save_file

WIDTH = 32
SHAPE = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 2}
SHAPE |= {"num_key_value_heads": 1, "max_position_embeddings": 4, "tie_word_embeddings": True}
INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}


def write(folder, settings, shapes, quantised):
    shapes |= {"input_layernorm.weight": [WIDTH], "post_attention_layernorm.weight": [WIDTH]}
    shapes |= {f"self_attn.{name}_proj.weight": [2, WIDTH] for name in "qkv"}
    layer = {name: torch.ones(shape) for name, shape in shapes.items()} | quantised
    layer["self_attn.o_proj.weight"] = torch.ones(WIDTH, 2)
    tensors = {f"model.layers.0.{name}": tensor.clone() for name, tensor in layer.items()}
    tensors["model.embed_tokens.weight"] = torch.ones(257, WIDTH, dtype=torch.bfloat16)
    tensors["model.norm.weight"] = torch.ones(WIDTH)
    Path(folder).mkdir()
    save_file(tensors, f"{folder}/model.safetensors")
    Path(folder, "config.json").write_text(json.dumps(SHAPE | {"vocab_size": 257} | settings))


def write_llama(folder, quantization, inner, down):
    settings = {"model_type": "llama", "intermediate_size": inner}
    shapes = {f"mlp.{name}_proj.weight": [inner, WIDTH] for name in ("gate", "up")}
    down = {f"mlp.down_proj.{name}": tensor for name, tensor in down.items()}
    write(folder, settings | {"quantization_config": quantization}, shapes, down)


write_llama(
    "fp8",
    {"quant_method": "fp8", "weight_block_size": [128, 128]},
    128,
    {
        "weight": torch.ones(WIDTH, 128).to(torch.float8_e4m3fn),
        "weight_scale_inv": torch.ones(1, 1),
    },
)
write_llama(
    "int4",
    {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
    },
    32,
    {
        "weight_packed": torch.ones(WIDTH, 4, dtype=torch.int32),
        "weight_scale": torch.ones(WIDTH, 1),
        "weight_shape": torch.tensor([WIDTH, 32]),
    },
)
experts = {}
for name, rows in (("gate_up_proj", 2 * WIDTH), ("down_proj", WIDTH)):
    experts[f"mlp.experts.{name}_blocks"] = torch.ones(1, rows, 1, 16, dtype=torch.uint8)
    experts[f"mlp.experts.{name}_scales"] = torch.full((1, rows, 1), 127, dtype=torch.uint8)
    experts[f"mlp.experts.{name}_bias"] = torch.ones(1, rows)
biases = {f"self_attn.{name}_proj.bias": [WIDTH if name == "o" else 2] for name in "qkvo"}
write(
    "mxfp4",
    {"model_type": "gpt_oss", "num_local_experts": 1, "num_experts_per_tok": 1}
    | {"intermediate_size": WIDTH, "quantization_config": {"quant_method": "mxfp4"}},
    biases | {"mlp.router.weight": [1, WIDTH], "mlp.router.bias": [1], "self_attn.sinks": [1]},
    experts,
)

tokens = [*(bytes([byte]) for byte in range(256)), b"ab"]
lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
Path("tiktoken.model").write_text("".join(lines))
