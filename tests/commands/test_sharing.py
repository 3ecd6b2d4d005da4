"""Copies of busy experts, sequences that ranks share, and a head that stages share."""

import json

import pytest
from conftest import (
    QWEN3,
    assert_same_state,
    metrics,
    newest_checkpoint,
    refusal,
    result_of,
    shared_file,
)
from conversations import Chats
from simulator import BF16, GPU, simulated, step_counts

EXACT = ["parallel.reproducible=true", "parallel.token_block=7"]
# Ranks, and the sizes of expert groups, context groups and pipelines; sharding; spare slots.
LAYOUTS = [
    (8, 2, 2, 2, True, 1),
    (3, 3, 3, 1, False, 2),
    (6, 3, 2, 1, True, 0),
    (4, 2, 1, 2, False, 2),
]
HYBRID = ["model.delta_layers=[0]", "model.mamba_layers=[2]", "model.num_layers=3"]
HYBRID += ["model.recurrent_key_heads=2", "model.sliding_window=5", "model.attention_sinks=true"]
# The noise is off and the router stays as it starts, so that its loads are uneven.
SKEWED = ["moe.use_noisy_top_k=false", "moe.balance_loss=none", "train.batch_size=48"]


def train_on_each(trainer, name, options, layouts, **how):
    """Two steps on each, so that the second uses copies."""
    for index, (ranks, expert, context, stages, sharded, slots) in enumerate(layouts):
        keys = {"expert": expert, "context": context, "pipeline": stages}
        keys |= {"shard_weights": str(sharded).lower(), "spare_experts": slots}
        layout = [f"parallel.{key}={value}" for key, value in keys.items()]
        stop = f"--stop-at-step={2 * index + 2}"
        run = trainer.train(name, *options, *layout, stop, ranks=ranks, **how)
        manifest = json.loads((newest_checkpoint(run) / "manifest.json").read_text())
        assert ("copies" in manifest) == (slots > 0)
        if "model.vocab_size=3001" in options and not sharded:
            assert ("of which the first stage does" in trainer.log) == (stages > 1)
    return run


def assert_same_run(run, alone):
    assert result_of("inspect", run)["digest"] == result_of("inspect", alone)["digest"]
    for key in ("loss", "balance_loss", "grad_norm", "expert_tokens"):
        assert metrics(run, key) == metrics(alone, key)
    assert metrics(run)[-1].get("val_loss") == metrics(alone)[-1].get("val_loss")


@pytest.mark.parametrize(
    ("precision", "model"),
    [("fp32", ["model.vocab_size=3001", "train.batch_size=64"]), ("bf16", [*QWEN3, *HYBRID])],
)
def test_all_five_kinds_of_parallelism_give_one_digest(project, precision, model):
    options = [*EXACT, *model, f"train.precision={precision}", "train.steps=8"]
    run = train_on_each(project, "run", options, LAYOUTS)
    assert_same_run(run, project.train("alone", *options))


def test_lora_on_packed_conversations_gives_one_digest(project):
    chats = Chats(project)
    chats.make_model("deepseek_v3")
    options = [*EXACT, "lora.rank=2", "lora.tokens=[97]", "data.packing=true", "train.steps=8"]
    options += ["data.validation_fraction=0.2", "train.recompute=true"]
    run = train_on_each(chats, "run", options, LAYOUTS)
    assert_same_run(run, chats.train("alone", *options))


@pytest.mark.parametrize("model", [[*BF16, *HYBRID], [*GPU, "data.packing=true"]])
def test_the_simulated_gpu_gives_one_digest_over_nccl(project, model):
    options = [*EXACT, *model, "train.steps=4", "train.batch_size=4", "train.eval_tokens=32"]
    run = train_on_each(
        project, "run", options, [(4, 2, 2, 2, True, 1), LAYOUTS[1]], env=simulated()
    )
    assert "; nccl" in project.log
    assert_same_run(run, project.train("alone", *options, env=simulated()))


@pytest.mark.parametrize("device", [[], GPU])
def test_verify_checks_shared_sequences_and_copies(project, device):
    """Three ranks share four heads, which have two key heads."""
    options = [*QWEN3, *HYBRID, *device, "parallel.context=3", "parallel.spare_experts=2"]
    how = {"env": simulated()} if device else {}
    assert result_of("verify", *project.arguments("run", *options)[1:], ranks=3, **how)["passed"]


def test_copies_even_out_a_router_that_sends_every_token_to_one_expert(project):
    project.text.write_text("a" * 20000)
    options = [*QWEN3, *SKEWED, "model.dropout=0", "moe.top_k=1", "optimizer.lr=0", "train.steps=3"]
    run = project.train("run", *options, ranks=4)
    assert all(sorted(layer)[-2] == 0 for layer in metrics(run)[-1]["expert_tokens"])
    assert metrics(run, "rank_imbalance") == [4, 1, 1]
    without = project.train("without", *options, "parallel.spare_experts=0", ranks=4)
    assert metrics(without, "rank_imbalance") == [4, 4, 4]

    def plan(*more):
        arguments = [*project.arguments("run", *options, "parallel.expert=4", *more)[1:]]
        return result_of("plan", *arguments, "--ranks=4", f"--loads={run}")

    copied, plain = plan(), plan("parallel.spare_experts=0")
    assert [copied["rank_imbalance"], plain["rank_imbalance"]] == [1, 4]
    assert copied["bytes_per_rank"]["copies"] > plain["bytes_per_rank"]["copies"] == 0
    assert copied["bytes_sent_per_step"]["copies"] > plain["bytes_sent_per_step"]["copies"] == 0
    other = project.arguments("run", "moe.num_experts=6")[1:]
    assert "--loads" in refusal("plan", *other, "--ranks=2", f"--loads={run}")


def test_a_resume_on_the_same_layout_keeps_the_copies_and_so_the_bits(project):
    options = [*SKEWED, "parallel.expert=2", "train.steps=5", "parallel.rebalance_every=2"]
    whole = project.train("whole", *options, ranks=4)
    project.train("run", *options, "--stop-at-step=3", ranks=4)
    assert json.loads((newest_checkpoint(project.folder / "run") / "manifest.json").read_text())[
        "copies"
    ]
    assert_same_state(project.train("run", *options, ranks=4), whole)


def test_copies_add_no_host_wait_and_a_frozen_expert_travels_once(project):
    chats = Chats(project)
    chats.make_model("qwen3_moe")

    def counts(slots):
        folder = project.folder / f"counts-{slots}"
        folder.mkdir()
        options = [*GPU, "train.precision=bf16", "lora.rank=1", "train.steps=4", "optimizer.lr=0"]
        chats.write(chats.rows[:4])
        variables = simulated(CONCLAVE_SIMULATED_COUNTS=str(folder))
        chats.train(f"{slots}", *options, f"parallel.spare_experts={slots}", ranks=2, env=variables)
        return [step_counts(folder, index).values() for index in (1, 2)]

    def total(step, what):
        return sum(place[what] for place in step)

    (first, later), (plain, _) = counts(2), counts(0)
    assert total(first, "host_waits") == total(later, "host_waits") == total(plain, "host_waits")
    assert total(first, "sent_bytes") > total(later, "sent_bytes")


def test_a_context_group_that_cannot_be_formed_is_refused(project):
    assert "parallel.context is 2" in project.refusal("run", "parallel.context=2")
    assert "train.kernels: tuned" in project.refusal(
        "run", "parallel.context=2", "train.kernels=reference"
    )
    project.train("run", "parallel.context=2", "parallel.reproducible=true", ranks=2)
    assert "lower parallel.token_block" in project.log


def test_plan_fits_a_long_context_by_sharing_it():
    model = shared_file("models/qwen3-30b-a3b")
    asked = [
        "plan",
        model,
        "lora.rank=16",
        "model.context_length=131072",
        "--ranks=8",
        "--gpu=h100",
    ]
    plan = result_of(*asked)
    assert plan["fits"]
    assert f"parallel.context={plan['context']}" in plan["overrides"]
    assert plan["bytes_sent_per_step"]["context"] > 0
    assert not result_of(*asked[:4], "parallel.context=1", *asked[4:])["fits"]
