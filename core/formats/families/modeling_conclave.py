"""A Mixture-of-Experts language model from Conclave, for transformers' trust_remote_code."""

import copy
import math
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
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import CausalLMOutputWithPast


class ConclaveConfig(PretrainedConfig):
    model_type = "conclave"
    keys_to_ignore_at_inference = ["past_key_values", "cache"]  # noqa: RUF012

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


def size_of(setting: Any, otherwise: int) -> int:
    return otherwise if setting == "auto" else int(setting)


class Norm(nn.RMSNorm):
    """A zero-centred one multiplies by one plus its weight."""

    def __init__(self, config: Any, size: int, eps: float = 0) -> None:
        super().__init__(size, eps or config.rms_norm_eps)
        self.is_centered = config.zero_centered_norms

    def forward(self, x: Tensor) -> Any:
        normed = functional.rms_norm(x.float(), self.normalized_shape, eps=self.eps)
        return (normed * (self.weight.float() + self.is_centered)).to(x.dtype)


def norm_if(wanted: bool, config: Any) -> nn.Module:
    return Norm(config, config.hidden_size) if wanted else nn.Identity()


def as_in_layer(config: Any, layer: int) -> Any:
    """The settings of one layer's attention, with any of the full_* ones applied."""
    own = copy.copy(config)
    if layer not in config.full_attention_layers:
        own.full_rope_share, own.full_keys_as_values = 1, False
        return own
    own.window = 0
    own.head_dim = size_of(config.full_head_dim, config.head_dim)
    own.num_key_value_heads = size_of(config.full_kv_heads, config.num_key_value_heads)
    own.rope_theta = config.full_rope_theta or config.rope_theta
    return own


def yarn_magnitude(config: Any, weight: float) -> float:
    is_scaled = config.rope_rule == "yarn" and config.rope_factor > 1
    return 1 + 0.1 * weight * math.log(config.rope_factor) if is_scaled else 1


def rope_magnitude(config: Any) -> float:
    if config.rope_rule == "yarn" and config.rope_attention_factor:
        return float(config.rope_attention_factor)
    if config.rope_mscale and config.rope_mscale_all_dim:
        above = yarn_magnitude(config, config.rope_mscale)
        return above / yarn_magnitude(config, config.rope_mscale_all_dim)
    return yarn_magnitude(config, 1)


def rope_frequencies(config: Any, size: int, device: torch.device) -> Any:
    """Scaling slows each pair by a share of its factor."""
    pairs = torch.arange(size // 2, device=device)
    plain = config.rope_theta ** (-pairs / (size // 2))
    turns = config.rope_original_context / (2 * math.pi)
    share = torch.full_like(plain, config.rope_rule == "linear")
    if config.rope_rule == "llama3":
        low, high = config.rope_low_freq_factor, config.rope_high_freq_factor
        share = 1 - ((turns * plain - low) / (high - low)).clamp(0, 1)
    if config.rope_rule == "yarn":
        low, high = (
            size * math.log(turns / beta) / (2 * math.log(config.rope_theta))
            for beta in (config.rope_beta_fast, config.rope_beta_slow)
        )
        if config.rope_truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, size - 1)
        share = ((pairs - low) / (high - low or 0.001)).clamp(0, 1)
    is_turning = pairs < int(config.full_rope_share * size) // 2
    return plain * (1 - share + share / config.rope_factor) * is_turning


def rotate(x: Tensor, positions: Tensor, config: Any) -> Tensor:
    """RoPE on the start of each head of [batch, heads, tokens, size], pairing i with i + half."""
    size = size_of(config.rope_dim, config.head_dim)
    angles = positions[:, None, :, None] * rope_frequencies(config, size, x.device)
    cosine, sine = angles.cos() * rope_magnitude(config), angles.sin() * rope_magnitude(config)
    low, high = x[..., :size].chunk(2, -1)
    turned = [low * cosine - high * sine, high * cosine + low * sine, x[..., size:]]
    return torch.cat(turned, -1).to(x.dtype)


def remember(cache: Any, k: Tensor, v: Tensor, layer: int) -> Any:
    """A static cache is longer than the text, and in transformers 4 is told where to write."""
    slots = torch.arange(k.shape[2], device=k.device) + cache.get_seq_length(layer)
    return cache.update(k, v, layer, {"cache_position": slots})


class Attention(nn.Module):
    """A subclass makes the queries, keys, values and any gates: [batch, tokens, heads, size]."""

    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        self.heads = config.num_attention_heads
        self.value_size = size_of(config.value_dim, config.head_dim)
        self.window = config.window
        factor = yarn_magnitude(config, config.rope_mscale_all_dim if config.kv_rank else 0)
        self.scale = config.attention_scale or factor**2 / math.sqrt(config.head_dim)
        self.sinks = nn.Parameter(torch.zeros(self.heads)) if config.attention_sinks else None
        self.o_proj = nn.Linear(
            self.heads * self.value_size, config.hidden_size, config.output_bias
        )

    def project(self, x: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def mix(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
        """`visible` is boolean, or else is added to the scores."""
        if self.window:
            keys = torch.arange(k.shape[2], device=k.device)
            is_far = keys <= keys[-q.shape[2] :, None] - self.window
            visible = torch.where(
                is_far, False if visible.dtype == torch.bool else -torch.inf, visible
            )
        if self.sinks is None:
            return functional.scaled_dot_product_attention(
                q, k, v, visible, scale=self.scale, enable_gqa=True
            )
        k, v = (part.repeat_interleave(self.heads // k.shape[1], 1) for part in (k, v))
        scores = q @ k.mT * self.scale
        scores = (
            scores.where(visible, -torch.inf) if visible.dtype == torch.bool else scores + visible
        )
        sinks = self.sinks[:, None, None].expand_as(scores[..., :1])
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1].to(v.dtype) @ v

    def forward(self, x: Tensor, positions: Tensor, visible: Tensor, cache: Any) -> Any:
        q, k, v, *gates = (part.transpose(1, 2) for part in self.project(x))
        if self.config.positions == "rope":
            q, k = (rotate(part, positions, self.config) for part in (q, k))
        if cache is not None:
            k, v = (part[:, :, : visible.shape[-1]] for part in remember(cache, k, v, self.layer))
        mixed = self.mix(q, k, v, visible) * (gates[0].sigmoid() if gates else 1)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class GroupedAttention(Attention):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__(config, layer)
        width, size, groups = config.hidden_size, config.head_dim, config.num_key_value_heads
        gate = self.value_size if config.attention_gate else 0
        self.q_proj = nn.Linear(width, self.heads * (size + gate), config.qkv_bias)
        self.k_proj = nn.Linear(width, groups * size, config.qkv_bias)
        if not config.full_keys_as_values:
            self.v_proj = nn.Linear(width, groups * self.value_size, config.qkv_bias)
        if config.qk_norm:
            is_wide = config.qk_norm_scope == "width"
            self.q_norm = Norm(config, size * (self.heads if is_wide else 1))
            self.k_norm = Norm(config, size * (groups if is_wide else 1))

    def project(self, x: Tensor) -> list[Tensor]:
        config = self.config
        heads, k = self.q_proj(x).unflatten(-1, (self.heads, -1)), self.k_proj(x)
        q, gates = heads[..., : config.head_dim].flatten(2), heads[..., config.head_dim :]
        v = k if config.full_keys_as_values else self.v_proj(x)
        if config.value_norm:
            by_head = v.unflatten(-1, (-1, self.value_size))
            v = functional.rms_norm(by_head, [self.value_size], eps=config.rms_norm_eps).flatten(2)
        if config.qk_norm:
            q = self.q_norm(q.unflatten(-1, (-1, len(self.q_norm.weight)))).flatten(2)
            k = self.k_norm(k.unflatten(-1, (-1, len(self.k_norm.weight)))).flatten(2)
        if config.qkv_clip:
            q, k, v = (part.clamp(-config.qkv_clip, config.qkv_clip) for part in (q, k, v))
        sizes = config.head_dim, config.head_dim, self.value_size
        parts = [x.unflatten(-1, (-1, size)) for x, size in zip((q, k, v), sizes, strict=True)]
        return [*parts, gates] if config.attention_gate else parts


class LatentAttention(Attention):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__(config, layer)
        width, self.plain = config.hidden_size, config.head_dim - config.rope_dim
        if config.query_rank:
            self.q_a_proj = nn.Linear(width, config.query_rank, config.qkv_bias)
            self.q_a_layernorm = Norm(config, config.query_rank, 1e-6)
            self.q_b_proj = nn.Linear(config.query_rank, self.heads * config.head_dim, bias=False)
        else:
            self.q_proj = nn.Linear(width, self.heads * config.head_dim, bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(
            width, config.kv_rank + config.rope_dim, config.qkv_bias
        )
        self.kv_a_layernorm = Norm(config, config.kv_rank, 1e-6)
        self.kv_b_proj = nn.Linear(
            config.kv_rank, self.heads * (self.plain + self.value_size), bias=False
        )

    def for_rope(self, plain: Tensor, rotary: Tensor) -> Tensor:
        """Puts a head in the order that `rotate` takes."""
        if self.config.rope_interleaved:
            rotary = torch.cat([rotary[..., ::2], rotary[..., 1::2]], -1)
        return torch.cat([rotary.expand(*plain.shape[:-1], -1), plain], -1)

    def project(self, x: Tensor) -> list[Tensor]:
        config, plain = self.config, self.plain
        q = (
            self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
            if config.query_rank
            else self.q_proj(x)
        )
        latent, rotary = self.kv_a_proj_with_mqa(x).split([config.kv_rank, config.rope_dim], -1)
        kv = self.kv_b_proj(self.kv_a_layernorm(latent))
        q, kv = (part.unflatten(-1, (self.heads, -1)) for part in (q, kv))
        k = self.for_rope(kv[..., :plain], rotary[:, :, None])
        return [self.for_rope(q[..., :plain], q[..., plain:]), k, kv[..., plain:]]


def scan(parts: list[Tensor], documents: Tensor, is_delta: bool) -> Tensor:
    """Takes q, k, v, the strengths and the fades' logarithms, as [batch, heads, tokens, size]."""
    state = parts[0].new_zeros(*parts[0].shape[:2], parts[1].shape[-1], parts[2].shape[-1])
    outputs, last = [], documents[:, None, :1, None]
    chunks = [part.split(64, 2) for part in (*parts, documents[:, None, :, None])]
    for q, k, v, strength, log_fade, own in zip(*chunks, strict=True):
        total = log_fade.cumsum(2)
        decays = (total - total.mT).where((own == own.mT).tril(), -torch.inf).exp()
        from_start = total.exp() * (own == last)
        u = strength * (v - from_start * (k @ state) if is_delta else v)
        if is_delta:
            lower = strength * (k @ k.mT) * decays
            u = torch.linalg.solve_triangular(lower, u, upper=False, unitriangular=True)
        outputs.append(from_start * (q @ state) + (q @ k.mT * decays) @ u)
        state = from_start[:, :, -1:] * state + k.mT @ (decays[:, :, -1:].mT * u)
        last = own[:, :, -1:]
    return torch.cat(outputs, 2)


class Recurrent(nn.Module):
    """Gated DeltaNet or Mamba-2. Its cache has the projected inputs, which it scans again."""

    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self.layer, self.is_delta = layer, layer in config.delta_layers
        self.heads = size_of(config.recurrent_heads, config.num_attention_heads)
        self.groups = size_of(config.recurrent_key_heads, self.heads)
        self.keys = self.groups * size_of(config.recurrent_key_dim, config.head_dim)
        self.values = self.heads * size_of(config.recurrent_value_dim, config.head_dim)
        channels, self.eps = 2 * self.keys + self.values, config.rms_norm_eps
        projected = channels + self.values + self.heads * (2 if self.is_delta else 1)
        self.in_proj = nn.Linear(config.hidden_size, projected, config.recurrent_bias)
        self.conv1d = nn.Conv1d(
            channels,
            channels,
            config.recurrent_taps,
            groups=channels,
            bias=config.recurrent_conv_bias,
        )
        self.A_log, self.dt_bias = (nn.Parameter(torch.zeros(self.heads)) for _ in range(2))
        self.D = None if self.is_delta else nn.Parameter(torch.ones(self.heads))
        self.norm = nn.RMSNorm(self.values // self.heads if self.is_delta else self.values)
        self.out_proj = nn.Linear(self.values, config.hidden_size, config.recurrent_bias)

    def convolve(self, x: Tensor, documents: Tensor) -> Tensor:
        total = torch.zeros_like(x) if self.conv1d.bias is None else self.conv1d.bias
        for back, tap in enumerate(self.conv1d.weight[:, 0].flip(1).T):
            is_own = functional.pad(documents, (back, 0), value=-1)[:, : x.shape[1]] == documents
            earlier = functional.pad(x, (0, 0, back, 0))[:, : x.shape[1]]
            total = total + earlier * is_own[..., None] * tap
        return functional.silu(total)

    def recur(self, projected: Tensor, documents: Tensor) -> Tensor:
        keys, values, heads = self.keys, self.values, self.heads
        if self.is_delta:
            x, gate, strength, decay = projected.split(
                [2 * keys + values, values, heads, heads], -1
            )
            q, k, v = self.convolve(x, documents).split([keys, keys, values], -1)
        else:
            gate, x, decay = projected.split([values, 2 * keys + values, heads], -1)
            v, k, q = self.convolve(x, documents).split([values, keys, keys], -1)
        q, k = (
            x.unflatten(-1, (self.groups, -1)).repeat_interleave(heads // self.groups, 2)
            for x in (q, k)
        )
        v, gate = v.unflatten(-1, (heads, -1)), functional.silu(gate)
        step = functional.softplus(decay + self.dt_bias)[..., None]
        if self.is_delta:
            q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
            q = q / math.sqrt(q.shape[-1])
        writes = strength.sigmoid()[..., None] if self.is_delta else step
        parts = q, k, v, writes, -step * self.A_log.float().exp()[:, None]
        o = scan([x.transpose(1, 2) for x in parts], documents, self.is_delta).transpose(1, 2)
        if self.D is None:
            return (functional.rms_norm(o, o.shape[-1:], eps=self.eps) * self.norm.weight).flatten(
                2
            ) * gate
        o = ((o + self.D[:, None] * v).flatten(2) * gate).unflatten(-1, (self.groups, -1))
        return functional.rms_norm(o, o.shape[-1:], eps=self.eps).flatten(2) * self.norm.weight

    def forward(self, x: Tensor, _: Tensor, visible: Tensor, cache: Any) -> Any:
        # A document starts at each token that does not see the one before it.
        sees = visible[:, 0] if visible.dtype == torch.bool else visible[:, 0] == 0
        goes_on = functional.pad(sees, (1, 0)).diagonal(sees.shape[2] - x.shape[1], 1, 2)
        rows = self.in_proj(x)
        rows = torch.cat([rows, ~goes_on.expand(x.shape[:2])[..., None]], -1)[:, None]
        if cache is not None:
            rows = remember(cache, rows, rows, self.layer)[0][:, :, : visible.shape[-1]]
        with torch.autocast(x.device.type, enabled=False):
            y = self.recur(rows[:, 0, :, :-1].float(), rows[:, 0, :, -1].long().cumsum(1))
        return self.out_proj(y[:, -x.shape[1] :].to(x.dtype))


class Expert(nn.Module):
    def __init__(self, config: Any, width: int, inner: int) -> None:
        super().__init__()
        self.activation = config.hidden_act
        bias = config.expert_bias
        is_gated = self.activation in ("silu", "clamped_swiglu", "gelu_pytorch_tanh")
        self.gate_proj = nn.Linear(width, inner, bias) if is_gated else None
        self.up_proj = nn.Linear(width, inner, bias)
        self.down_proj = nn.Linear(inner, width, bias)

    def forward(self, x: Tensor) -> Any:
        if self.gate_proj is None:
            return self.down_proj(ACT2FN[self.activation](self.up_proj(x)))
        if self.activation != "clamped_swiglu":
            return self.down_proj(ACT2FN[self.activation](self.gate_proj(x)) * self.up_proj(x))
        gate, up = self.gate_proj(x).clamp(max=7), self.up_proj(x).clamp(-7, 7)
        return self.down_proj(gate * (1.702 * gate).sigmoid() * (up + 1))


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
        self.gate = nn.Linear(config.hidden_size, config.num_experts, config.router_bias)
        width, inner = config.hidden_size, config.moe_intermediate_size
        routed = config.latent_dim or width
        self.experts = nn.ModuleList(
            Expert(config, routed, inner) for _ in range(config.num_experts)
        )
        shared = config.shared_experts * size_of(config.shared_dim, inner)
        self.shared_experts = Expert(config, width, shared) if shared else None
        self.router_norm = norm_if(config.router_norm, config)
        self.shared_norm = norm_if(config.branch_norms and shared, config)
        self.shared_output_norm = norm_if(config.branch_norms and shared, config)
        self.output_norm = norm_if(config.branch_norms, config)
        self.latent_down, self.latent_up = (
            nn.Linear(*sizes, config.expert_bias) if config.latent_dim else nn.Identity()
            for sizes in ((width, routed), (routed, width))
        )
        if config.expert_scales:
            self.expert_scales = nn.Parameter(torch.ones(config.num_experts))
        if config.shared_gate:
            self.shared_expert_gate = nn.Linear(config.hidden_size, 1, bias=False)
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

    def route(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        config = self.config
        with torch.autocast(rows.device.type, enabled=False):
            scores = functional.linear(rows.float(), self.gate.weight.float())
        if config.router_bias:
            scores = scores + self.gate.bias
        if config.router_norm:
            scores = scores / math.sqrt(config.hidden_size)
        affinities = affinities_of(scores, config)
        if config.selection_bias or config.top_groups < config.num_groups:
            scores = self.steer(affinities)
        chosen = best_first(scores)[:, : config.num_experts_per_tok]
        gates = affinities.gather(1, chosen)
        if config.norm_topk_prob:
            gates = gates / (gates.sum(-1, keepdim=True) + 1e-20)
        if config.expert_scales:
            gates = gates * self.expert_scales[chosen]
        return chosen, gates * config.routing_scale

    def forward(self, x: Tensor, stream: Tensor) -> Tensor:
        """`x` is the normalised `stream`. A branch with a norm of its own starts from that."""
        config, rows, stream = self.config, x.flatten(0, 1), stream.flatten(0, 1)
        chosen, gates = self.route(self.router_norm(stream) if config.router_norm else rows)
        sent = self.latent_down(rows)
        total = torch.zeros_like(sent, dtype=torch.float32)
        for number, expert in enumerate(self.experts):
            row, choice = torch.where(chosen == number)
            total.index_add_(0, row, expert(sent[row]) * gates[row, choice, None])
        y: Tensor = self.output_norm(self.latent_up(total.to(x.dtype)))
        if self.shared_experts is not None:
            rows = self.shared_norm(stream) if config.branch_norms else rows
            gate = self.shared_expert_gate(rows).sigmoid() if config.shared_gate else 1
            y = y + self.shared_output_norm(self.shared_experts(rows) * gate)
        return y.view_as(x)


def mixer_of(config: Any, layer: int) -> nn.Module:
    if layer in config.delta_layers or layer in config.mamba_layers:
        return Recurrent(config, layer)
    kind = LatentAttention if config.kv_rank else GroupedAttention
    return kind(as_in_layer(config, layer), layer)


class Block(GradientCheckpointingLayer):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self.layer, self.multiplier, width = layer, config.residual_multiplier, config.hidden_size
        self.mixes = layer not in config.feed_forward_only_layers
        self.feeds_forward = layer not in config.mixer_only_layers
        self.is_dense = layer in config.dense_layers
        if self.mixes:
            self.input_layernorm = Norm(config, width)
            self.self_attn = mixer_of(config, layer)
            self.attention_output_norm = norm_if(config.post_norms, config)
        if self.feeds_forward:
            self.post_attention_layernorm = Norm(config, width)
            dense = size_of(config.dense_dim, 4 * width)
            self.mlp = Expert(config, width, dense) if self.is_dense else Mixture(config)
            self.mlp_output_norm = norm_if(config.post_norms, config)
        self.layer_scalar: Tensor | None
        self.register_buffer("layer_scalar", torch.ones(1) if config.layer_scalars else None)

    def forward(self, x: Tensor, positions: Tensor, visible: Tensor, cache: Any) -> Any:
        if self.mixes:
            y = self.self_attn(self.input_layernorm(x), positions, visible, cache)
            x = x + self.attention_output_norm(y) * self.multiplier
        elif cache is not None:  # a cache tells its length by any layer's
            remember(cache, x[:, None, :, :1], x[:, None, :, :1], self.layer)
        if self.feeds_forward:
            normed = self.post_attention_layernorm(x)
            y = self.mlp(normed) if self.is_dense else self.mlp(normed, x)
            x = x + self.mlp_output_norm(y) * self.multiplier
        return x if self.layer_scalar is None else x * self.layer_scalar.to(x.dtype)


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
        self.multiplier = config.embedding_multiplier
        self.rounds_multiplier = config.round_embedding_multiplier
        self.embed_positions = None
        if config.positions == "learned":
            self.embed_positions = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.layers = nn.ModuleList(Block(config, i) for i in range(config.num_hidden_layers))
        self.norm = Norm(config, config.hidden_size)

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
        x = x * (x.new_tensor(self.multiplier) if self.rounds_multiplier else self.multiplier)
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


def loss_options_among(options: dict[str, Any]) -> dict[str, Any]:
    """Refuses any argument that could have been meant to change the result."""
    for_loss = {"num_items_in_batch", "shift_labels", "ignore_index"}
    # These only repeat what the cache and position_ids say.
    implied = {
        "cache_position",
        "seq_idx",
        "cu_seq_lens_q",
        "cu_seq_lens_k",
        "max_length_q",
        "max_length_k",
    }
    unset = {
        name for name in ("output_attentions", "output_router_logits") if not options.get(name)
    }
    if unknown := options.keys() - for_loss - implied - unset:
        raise TypeError(f"ConclaveForCausalLM does not implement {', '.join(sorted(unknown))}")
    return {name: options[name] for name in for_loss & options.keys()}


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
        cache: Any = None,
        **options: Any,
    ) -> Any:
        """`cache` is the name of `past_key_values` from transformers 5.24 on."""
        loss_options = loss_options_among(options)
        if cache is not None:
            past_key_values = cache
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
        logits = self.lm_head(x[:, kept]) / self.config.logits_divisor
        if cap := self.config.logit_cap:
            logits = cap * (logits / cap).tanh()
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
