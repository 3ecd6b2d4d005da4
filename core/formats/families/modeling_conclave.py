"""A Mixture-of-Experts language model from Conclave, for transformers' trust_remote_code."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import (
    DynamicCache,
    GenerationMixin,
    PretrainedConfig,
    PreTrainedModel,
    StoppingCriteria,
    StoppingCriteriaList,
)
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import CausalLMOutputWithPast


class ConclaveConfig(PretrainedConfig):
    model_type = "conclave"
    keys_to_ignore_at_inference = ["past_key_values"]  # noqa: RUF012

    def __init__(
        self,
        rope_theta: float = 10000.0,
        use_cache: bool = True,
        tie_word_embeddings: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.rope_theta, self.use_cache = rope_theta, use_cache
        self.tie_word_embeddings = tie_word_embeddings


def rotate(x: Tensor, positions: Tensor, theta: float) -> Tensor:
    """RoPE on [batch, heads, tokens, head size], pairing element i with i + half."""
    half = x.shape[-1] // 2
    angles = positions[:, None, :, None] * theta ** (-torch.arange(half, device=x.device) / half)
    low, high, cosine, sine = x[..., :half], x[..., half:], angles.cos(), angles.sin()
    return torch.cat([low * cosine - high * sine, high * cosine + low * sine], -1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        width, size = config.hidden_size, config.head_dim
        self.q_proj = nn.Linear(width, config.num_attention_heads * size, config.qkv_bias)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * size, config.qkv_bias)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * size, config.qkv_bias)
        self.o_proj = nn.Linear(config.num_attention_heads * size, width, bias=False)
        self.q_norm = nn.RMSNorm(size, config.rms_norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(size, config.rms_norm_eps) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, positions: Tensor, visible: Tensor, cache: Any) -> Any:
        q, k, v = (
            projection(x).unflatten(-1, (-1, self.config.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = self.q_norm(q), self.k_norm(k)
        if self.config.positions == "rope":
            q, k = (rotate(part, positions, self.config.rope_theta) for part in (q, k))
        if cache is not None:
            # A static cache is longer than the text, and in transformers 4 is told where to write.
            slots = torch.arange(x.shape[1], device=x.device) + cache.get_seq_length(self.layer)
            stored = cache.update(k, v, self.layer, {"cache_position": slots})
            k, v = (part[:, :, : visible.shape[-1]] for part in stored)
        mixed = functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class Expert(nn.Module):
    def __init__(self, config: Any, count: int = 1) -> None:
        super().__init__()
        self.activation = getattr(functional, config.hidden_act)
        sizes = config.hidden_size, count * config.moe_intermediate_size
        self.gate_proj = nn.Linear(*sizes, bias=False) if config.hidden_act == "silu" else None
        self.up_proj = nn.Linear(*sizes, bias=False)
        self.down_proj = nn.Linear(sizes[1], sizes[0], bias=False)

    def forward(self, x: Tensor) -> Any:
        if self.gate_proj is None:
            return self.down_proj(self.activation(self.up_proj(x)))
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


def affinities_of(scores: Tensor, config: Any) -> Tensor:
    if config.scoring == "softmax":
        return scores.softmax(-1)
    if config.scoring == "sigmoid":
        return scores.sigmoid()
    raise ValueError(f"unknown scoring: {config.scoring}")


def best_first(values: Tensor) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)


class Mixture(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.gate = nn.Linear(config.hidden_size, config.num_experts, bias=False)
        self.experts = nn.ModuleList(Expert(config) for _ in range(config.num_experts))
        self.shared_experts = (
            Expert(config, config.shared_experts) if config.shared_experts else None
        )
        self.selection_bias: Tensor | None
        bias = torch.zeros(config.num_experts) if config.selection_bias else None
        self.register_buffer("selection_bias", bias)

    def steer(self, keys: Tensor) -> Tensor:
        """Adds the bias, and takes out the groups whose two best experts are too weak."""
        if self.selection_bias is not None:
            keys = keys + self.selection_bias
        keys = keys.view(len(keys), self.config.num_groups, -1)
        worth = keys.topk(min(2, keys.shape[2])).values.sum(2)
        loses = best_first(worth).argsort() >= self.config.top_groups
        return keys.masked_fill(loses[..., None], -torch.inf).flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        config, rows = self.config, x.flatten(0, 1)
        with torch.autocast(x.device.type, enabled=False):
            scores = functional.linear(rows.float(), self.gate.weight.float())
        affinities = affinities_of(scores, config)
        if config.selection_bias or config.top_groups < config.num_groups:
            scores = self.steer(affinities)
        chosen = best_first(scores)[:, : config.num_experts_per_tok]
        gates = affinities.gather(1, chosen)
        if config.norm_topk_prob:
            gates = gates / (gates.sum(-1, keepdim=True) + 1e-20)
        total = torch.zeros_like(rows, dtype=torch.float32)
        if self.shared_experts is not None:
            total += self.shared_experts(rows)
        for number, expert in enumerate(self.experts):
            row, choice = torch.where(chosen == number)
            total.index_add_(0, row, expert(rows[row]) * gates[row, choice, None])
        return total.to(x.dtype).view_as(x)


class Block(GradientCheckpointingLayer):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Mixture(config)

    def forward(self, x: Tensor, positions: Tensor, visible: Tensor, cache: Any) -> Any:
        x = x + self.self_attn(self.input_layernorm(x), positions, visible, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


def visible_keys(mask: Tensor | None, positions: Tensor, cached: int) -> Tensor:
    """Which keys each query sees: [batch, 1, new tokens, cached and new tokens]."""
    keys = torch.arange(cached + positions.shape[1], device=positions.device)
    queries = keys[cached:, None]
    if mask is not None:
        return (keys < queries) & mask.bool()[:, None, None, :] | (keys == queries)
    if cached > 0:
        return (keys <= queries)[None, None]
    # Documents that are packed into one row start where the positions do not go on by one.
    documents = (positions.diff(prepend=positions[:, :1]) != 1).cumsum(1)[:, None]
    return (keys <= queries) & (documents[..., None] == documents[..., None, :])


class Backbone(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embed_positions = None
        if config.positions == "learned":
            self.embed_positions = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.layers = nn.ModuleList(Block(config, i) for i in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None,
        positions: Tensor | None,
        cache: Any,
        keeps_states: bool,
    ) -> tuple[Tensor, tuple[Tensor, ...] | None]:
        """`mask` is [batch, cached and new tokens] and zero at padding, or attention's 4D one."""
        cached = 0 if cache is None else int(cache.get_seq_length())
        if positions is None and mask is not None and mask.dim() == 2:
            positions = (mask.bool().cumsum(1) - 1).clamp(min=0)[:, cached:]
        elif positions is None:
            positions = torch.arange(cached, cached + x.shape[1], device=x.device)[None]
        if mask is None or mask.dim() == 2:
            mask = visible_keys(mask, positions, cached)
        if self.embed_positions is not None:
            if positions.max() >= (limit := self.embed_positions.num_embeddings):
                raise ValueError(f"this model has learned positions for only {limit} tokens")
            x = x + self.embed_positions(positions)
        states = []
        for block in self.layers:
            states += [x] if keeps_states else []
            x = block(x, positions, mask, cache)
        x = self.norm(x)
        return x, (*states, x) if keeps_states else None


class ContextIsFull(StoppingCriteria):
    def __init__(self, length: int) -> None:
        self.length = length

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        return input_ids.new_full((len(input_ids),), input_ids.shape[1] >= self.length).bool()


class ConclaveForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = ConclaveConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["Block"]  # noqa: RUF012
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = Backbone(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()
        # Set only now, since post_init in transformers 4 refuses a name that is no parameter's.
        self._keep_in_fp32_modules_strict = {"selection_bias"}

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        **loss_options: Any,
    ) -> Any:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("give exactly one of input_ids and inputs_embeds")
        if self.training and self.is_gradient_checkpointing:
            past_key_values = None
        elif past_key_values is None and (
            self.config.use_cache if use_cache is None else use_cache
        ):
            past_key_values = DynamicCache()
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        x = self.model.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        x, states = self.model(
            x, attention_mask, position_ids, past_key_values, output_hidden_states
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(x[:, kept])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, logits.shape[-1], **loss_options)
        output = CausalLMOutputWithPast(loss, logits, past_key_values, states)
        return output.to_tuple() if return_dict is False else output

    def generate(self, *arguments: Any, **options: Any) -> Any:
        """With learned positions, it also stops at the end of the context."""
        if self.config.positions == "learned":
            full = ContextIsFull(self.config.max_position_embeddings)
            others = options.get("stopping_criteria") or []
            options["stopping_criteria"] = StoppingCriteriaList([*others, full])
        return super().generate(*arguments, **options)  # type: ignore[misc]
