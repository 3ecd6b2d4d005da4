"""The model of docs/model.md in plain PyTorch, written from that page and not from the kernels."""

import math

import torch
from torch.nn import functional


def splitmix(key, counter):
    mask = 2**64 - 1
    bits = (key + (counter + 1) * 0x9E3779B97F4A7C15) & mask
    bits = ((bits ^ bits >> 30) * 0xBF58476D1CE4E5B9) & mask
    bits = ((bits ^ bits >> 27) * 0x94D049BB133111EB) & mask
    return bits ^ bits >> 31


class Randomness:
    def __init__(self, seed, step, first_token):
        self.step_key = splitmix(splitmix(splitmix(0, seed), 1), step)
        self.first_token = first_token

    def uniforms(self, site, like):
        key, first = splitmix(self.step_key, site), self.first_token * like.shape[-1]
        bits = [splitmix(key, first + i) for i in range(like.numel())]
        pairs = torch.tensor([[b >> 40, b >> 16 & 0xFFFFFF] for b in bits]) / 2**24
        return pairs[:, 0].view(like.shape), pairs[:, 1].view(like.shape)

    def drop(self, site, x, probability):
        return x * (self.uniforms(site, x)[0] >= probability) / (1 - probability)

    def normal(self, site, like):
        u, v = self.uniforms(site, like)
        return (-2 * (1 - u).log()).sqrt() * (2 * math.pi * v).cos()


def variation(values):
    return values.var(correction=0) / (values.mean() ** 2 + 1e-10)


def allowed_keys(keys, moe):
    """-inf for the experts outside each token's best groups."""
    groups = keys.view(len(keys), moe["num_groups"], -1).clone()
    for row in groups:
        worth = [sum(sorted(group.tolist())[-2:]) for group in row]
        row[
            sorted(range(len(row)), key=lambda group: -worth[group])[moe["top_groups"] :]
        ] = -math.inf
    return groups.flatten(1)


def route(x, weights, at, moe, noise):
    """Gates [tokens, experts], the two losses, and what is logged of the routing."""
    experts, k, weight = moe["num_experts"], moe["top_k"], weights[at + "moe.router"]
    clean = x @ weight[:experts].T
    scale = functional.softplus(x @ weight[experts:].T) + 0.01
    scores = clean + scale * noise(clean)
    affinities = scores.sigmoid() if moe["scoring"] == "sigmoid" else scores.softmax(1)
    probabilities = affinities / affinities.sum(1, keepdim=True)
    keys = allowed_keys(affinities.detach() + weights.get(at + "moe.selection_bias", 0), moe)
    won = torch.zeros_like(scores).scatter(1, keys.topk(k).indices, 1)
    gates = affinities * won
    if moe["normalize_top_k"]:
        gates = gates / gates.sum(1, keepdim=True)
    balance = torch.zeros(())
    if moe["balance_loss"] == "switch":
        shares = weights.get(at + "moe.load_shares", won.mean(0) / k)
        balance = experts * (shares * probabilities.mean(0)).sum()
    elif moe["balance_loss"] == "importance_load":
        ranked = scores.sort(descending=True).values
        threshold = torch.where(won > 0, ranked[:, k : k + 1], ranked[:, k - 1 : k])
        load = torch.special.ndtr((clean - threshold) / scale).sum(0)
        balance = variation(gates.sum(0)) + variation(load)
    capacity = math.ceil(moe["capacity_factor"] * len(x) * k / experts) or math.inf
    kept = won * (won.cumsum(0) <= capacity)
    entropy = torch.special.entr(probabilities.detach()).sum(1).mean()
    logged = torch.cat([won.sum(0), entropy[None], (won - kept).sum()[None]])
    return gates * kept, balance, clean.logsumexp(1).square().mean(), logged


def follow_load(weights, counts, bias_rate):
    """What a step does to the routers' state, given its counts by layer and expert."""
    for layer, load in enumerate(counts):
        if (bias := weights.get(f"layers.{layer}.moe.selection_bias")) is not None:
            bias += bias_rate * (load.mean() - load).sign()
        if (shares := weights.get(f"layers.{layer}.moe.load_shares")) is not None:
            shares.copy_(load / load.sum())


def losses(weights, config, tokens, random):
    """For one micro-batch of the classic family: its cross-entropy, balance loss and z-loss, and by
    layer each expert's count, the entropy and the number of dropped choices."""
    model, moe = config["model"], config["moe"]

    def norm(x, name):
        return functional.rms_norm(x, x.shape[-1:], weights[name], model["norm_eps"])

    def drop(site, x):
        return random.drop(site, x, model["dropout"])

    x = drop(0, weights["token_embedding"][tokens[:, :-1]] + weights["position_embedding"])
    balance, z, routings = 0, 0, []
    for layer in range(model["num_layers"]):
        at = f"layers.{layer}."
        qkv = functional.linear(
            norm(x, at + "attention_norm"),
            weights[at + "attention.qkv"],
            weights.get(at + "attention.qkv_bias"),
        )
        heads = qkv.unflatten(2, (3, model["num_heads"], -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2)
        x = x + drop(4 * layer + 1, mixed.flatten(2) @ weights[at + "attention.output"].T)

        rows = norm(x, at + "moe_norm").flatten(0, 1)
        gates, layer_balance, layer_z, routing = route(
            rows,
            weights,
            at,
            moe,
            lambda like, site=4 * layer + 3: random.normal(site, like),
        )
        hidden = torch.einsum("nd,efd->nef", rows, weights[at + "moe.experts.up"])
        hidden = getattr(functional, moe["activation"])(hidden)
        output = torch.einsum("ne,nef,edf->nd", gates, hidden, weights[at + "moe.experts.down"])
        if moe["shared_experts"]:
            hidden = getattr(functional, moe["activation"])(rows @ weights[at + "moe.shared.up"].T)
            output = output + hidden @ weights[at + "moe.shared.down"].T
        routings.append(routing)
        x = x + drop(4 * layer + 2, output.view_as(x))
        balance += layer_balance / model["num_layers"]
        z += layer_z / model["num_layers"]
    logits = norm(x, "final_norm") @ weights["head"].T
    loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    return torch.stack([loss, balance, z]), torch.stack(routings)
