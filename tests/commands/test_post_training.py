"""DPO, GRPO and distillation."""

import json
import math
import shutil
import signal
import subprocess

import pytest
import torch
from conftest import (
    QWEN3,
    ROOT,
    Project,
    command_line,
    conclave,
    in_full,
    metrics,
    newest_checkpoint,
    refusal,
    result_of,
)
from conversations import END
from posts import MAX_TOKENS, Posts, assistant, program, read_rows, user, write_rows
from published import make_published
from readers import run_in
from simulator import GPU, simulated
from test_experiments import write_sweep
from test_export import export
from test_sharing import EXACT, HYBRID, LAYOUTS, assert_same_run, train_on_each
from transformers import AutoModelForCausalLM

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
# For each: the objective, Conclave's keys and TRL's.
BESIDE_TRL = {
    "dpo": ("dpo", ["dpo.beta=0.3", "train.micro_batch_size=2"], {"beta": 0.3}),
    "grpo": ("grpo", ["data.packing=true"], {}),
    "grpo-kl": (
        "grpo",
        ["grpo.kl_weight=0.5", "grpo.temperature=0.8"],
        {"beta": 0.5, "temperature": 0.8, "use_bias_correction_kl": True},
    ),
    "reverse": ("distill", [], {}),
    "forward": ("distill", ["distill.divergence=forward"], {"beta": 0}),
}
THEIR_NAMES = {
    "reward_margin": "rewards/margins",
    "reward": "reward",
    "kl": "kl",
    "completion_tokens": "completions/mean_length",
    "flat_group_share": "frac_reward_zero_std",
}


@pytest.fixture
def posts(project):
    return Posts(project)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, **EAGER)


def in_steps(values, size):
    return [values[first : first + size] for first in range(0, len(values), size)]


@pytest.fixture(scope="module")
def beside_trl(tmp_path_factory):
    """Four steps on three ranks, and TRL's on the same tokens. The head has two chunks."""
    posts = Posts(Project(tmp_path_factory.mktemp("trl")))
    teacher = posts.make_teacher()
    padded = {"vocab_size": 4200, "max_position_embeddings": posts.length}
    make_published("qwen3_moe", posts.model, **padded)
    make_published("llama", teacher, hidden_size=24, **padded)
    posts.write([{"messages": pair["prompt"] + pair["chosen"]} for pair in posts.pairs])
    runs, jobs = {}, {}
    for name, (objective, keys, settings) in BESIDE_TRL.items():
        posts.scored.unlink(missing_ok=True)
        common = ["train.steps=4", "optimizer.eps=1e-3", *posts.options[objective]]
        runs[name] = posts.train(name, *common, *keys, ranks=3)
        job = {"model": str(posts.model), "rows": posts.prompts, "batch": 4, "settings": settings}
        if objective == "dpo":
            job["rows"] = posts.pairs
        elif objective == "grpo":
            drawn = [row["completion_ids"] for row in read_rows(posts.scored.read_text())]
            drawn = [ids + [END] * (len(ids) < MAX_TOKENS) for ids in drawn]
            job |= {"completions": in_steps(drawn, 12), "batch": 12}
            job["settings"] = settings | {"num_generations": 3, "max_completion_length": MAX_TOKENS}
        else:
            answers = [[*pair["chosen"][0]["content"].encode(), END] for pair in posts.pairs]
            job |= {"completions": in_steps(answers, 4), "teacher": str(teacher)}
        jobs[name] = job | {"objective": objective, "output": f"{runs[name]}-trl"}
    file = posts.folder / "jobs.json"
    file.write_text(json.dumps(jobs))
    return runs, json.loads(run_in("trl", "in_trl.py", file))


@pytest.mark.parametrize("name", BESIDE_TRL)
def test_losses_and_gradients_are_those_of_trl(beside_trl, name):
    runs, logs = beside_trl
    for ours, theirs in zip(metrics(runs[name]), logs[name], strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-4)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)
        for key in ours.keys() & THEIR_NAMES:
            assert ours[key] == pytest.approx(theirs[THEIR_NAMES[key]], abs=1e-4), key
    trained = load(export(runs[name], runs[name].with_name(f"{name}-hf"))).state_dict()
    torch.testing.assert_close(trained, load(f"{runs[name]}-trl").state_dict(), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("objective", "keys"),
    [
        in_full("dpo", ["data.packing=true"]),
        ("dpo", ["lora.rank=2", "lora.tokens=[97]", "train.precision=bf16"]),
        in_full("grpo", ["grpo.kl_weight=0.1", "train.recompute=true"]),
        (
            "grpo",
            ["lora.rank=2", "grpo.kl_weight=0.1", "data.packing=true", "train.precision=bf16"],
        ),
        in_full("distill", ["lora.rank=2", "lora.tokens=[97]"]),
        ("on_policy", ["train.precision=bf16"]),
    ],
)
def test_one_digest_across_resumes_on_every_kind_of_layout(project, objective, keys):
    posts = Posts(project, "gpt_oss" if "train.precision=bf16" in keys else "deepseek_v3")
    posts.make_teacher("qwen3_moe" if objective == "distill" else "llama")
    options = [*EXACT, *posts.options[objective], *keys, "train.steps=8"]
    options += ["data.validation_fraction=0.2", "data.shuffle=true"]
    run = train_on_each(posts, "run", options, LAYOUTS)
    alone = posts.train("alone", *options, "train.generation_batch=1")
    assert_same_run(run, alone)
    assert metrics(run)[-1]["samples"] == metrics(alone)[-1]["samples"]
    if objective == "grpo":
        assert metrics(run, "log_prob_gap") == metrics(alone, "log_prob_gap") == [0] * 8
        assert metrics(run, "kl")[0] == 0 < metrics(run, "kl")[-1]
    if objective == "dpo":
        assert metrics(run, "reward_margin")[0] == 0


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_long_completions_of_a_hybrid_have_the_trainers_bits(project, precision):
    """They cross chunks of the scans and pages of the cache. The start has dropout and noise."""
    start = project.train(
        "start", *QWEN3, *HYBRID, "model.sliding_window=100", "model.num_layers=4"
    )
    rows = write_rows(project.folder / "rows.jsonl", [{"prompt": "the cat " * n} for n in (1, 11)])
    reward = program(project.folder, "for line in sys.stdin: print(len(line) % 7)")
    options = [f"train.init_from={start}", f"data.train={rows}", f"grpo.reward={reward}"]
    options += ["grpo.samples=3", "grpo.max_tokens=210", "train.steps=2", "train.batch_size=2"]
    options += ["parallel.reproducible=true", f"train.precision={precision}", "lora.rank=2"]
    options += ["model.context_length=300"]
    conclave("train", "grpo", *options, f"output={project.folder}/run", ranks=2)
    assert metrics(project.folder / "run", "log_prob_gap") == [0, 0]
    assert max(metrics(project.folder / "run", "completion_tokens")) > 100


@pytest.mark.parametrize("objective", ["dpo", "grpo", "distill", "on_policy"])
def test_quantised_models_on_the_simulated_gpu_follow_the_cpu(project, objective):
    posts = Posts(project, "granitemoe", usual=True)
    posts.make_teacher("mixtral", usual=True)
    options = [*posts.options[objective], "lora.rank=2", "lora.base_format=q8_0", "train.steps=2"]
    options += ["distill.teacher_format=q8_0", "grpo.kl_weight=0.1", "optimizer.eps=1e-3"]
    on_gpu = posts.train("gpu", *options, *GPU, ranks=2, env=simulated())
    assert "; nccl" in project.log
    on_cpu = posts.train("cpu", *options)
    for key in ("loss", "grad_norm"):
        assert metrics(on_gpu, key) == pytest.approx(metrics(on_cpu, key), rel=1e-3, abs=1e-4)
    assert max(line.get("log_prob_gap", 0) for line in metrics(on_gpu)) < 1e-4


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (4, ["parallel.pipeline=2", "parallel.spare_experts=2", "train.recompute=true"]),
        (2, ["parallel.context=2"]),
        (2, [*GPU, "parallel.spare_experts=2"]),
    ],
)
def test_a_prompt_that_is_computed_once_trains_as_if_repeated(posts, objective, ranks, keys):
    """Reproducible mode computes every token."""
    options = [*posts.options[objective], "data.packing=true", "train.micro_batch_size=2"]
    options += ["train.steps=3", "optimizer.eps=1e-3", "moe.balance_loss=switch"]
    expected = posts.train("every", *options, "parallel.reproducible=true")
    environment = {"env": simulated()} if GPU[0] in keys else {}
    run = posts.train("once", *options, *keys, ranks=ranks, **environment)
    for key in ("loss", "grad_norm", "balance_loss"):
        assert metrics(run, key) == pytest.approx(metrics(expected, key), rel=1e-4, abs=1e-5)
    assert metrics(run, "expert_tokens") == metrics(expected, "expert_tokens")


def test_grpo_gives_one_digest_on_simulated_gpus(posts):
    options = [*EXACT, *GPU, *posts.options["grpo"], "train.steps=2", "train.batch_size=2"]
    run = train_on_each(posts, "run", options, [(4, 2, 2, 2, True, 1)], env=simulated())
    assert_same_run(run, posts.train("alone", *options, env=simulated()))


@pytest.mark.parametrize("objective", ["dpo", "grpo", "on_policy"])
def test_verify_and_plan_know_each_objective(posts, objective):
    posts.make_teacher()
    arguments = posts.project.arguments("run", *posts.options[objective], *EXACT)[1:]
    checks = result_of("verify", *arguments, "--steps=2", ranks=2)["checks"]
    assert [(one["check"], one["difference"]) for one in checks[-2:]] == [
        ("log-probs", 0),
        ("samples", 0),
    ]
    memory = result_of("plan", *arguments, "--ranks=1")["bytes_per_rank"]
    assert (memory["cache"] > 0) == (objective != "dpo")
    weights = 4 * sum(one.numel() for one in load(posts.folder / "teacher").parameters())
    assert (memory["teacher"] >= weights) == (objective == "on_policy")


def sum_of_log_probs(model, prompt, answer):
    ids = torch.tensor([*b"u:", *prompt.encode(), END, *b"a:", *answer.encode(), END])
    each = model(ids[None, :-1]).logits[0].log_softmax(1).gather(1, ids[1:, None])
    return each[-len(answer) - 1 :].sum().item()


def test_with_lora_the_reference_is_the_base_itself(posts):
    held_out = write_rows(posts.folder / "held.jsonl", posts.pairs[:3])
    options = [*posts.options["dpo"], "lora.rank=2", "lora.tokens=[97,98]", "train.steps=4"]
    run = posts.train("run", *options, f"data.validation={held_out}", "optimizer.lr=0.03")
    tuned, margins = load(export(run, posts.folder / "merged")), []
    for pair in posts.pairs[:3]:
        chosen, rejected = (
            sum_of_log_probs(tuned, *texts) - sum_of_log_probs(posts.reference, *texts)
            for texts in (
                (pair["prompt"][0]["content"], pair[side][0]["content"])
                for side in ("chosen", "rejected")
            )
        )
        margins.append(0.1 * (chosen - rejected))
    first, last = metrics(run)[0], metrics(run)[-1]
    assert first["loss"] == pytest.approx(math.log(2)) == first["at_start"]["val_loss"]
    assert last["val_reward_margin"] == pytest.approx(sum(margins) / 3, abs=1e-4)
    assert last["val_reward_accuracy"] == sum(margin > 0 for margin in margins) / 3 > 0.5
    assert not (run / "reference.json").exists()
    assert "--answers" in refusal("eval", run)


def test_a_full_dpo_run_needs_its_start_again_only_for_new_pairs(posts):
    options = [*posts.options["dpo"], "train.steps=3"]
    whole = posts.train("whole", *options)
    posts.train("run", *options, "--stop-at-step=1")
    shutil.move(posts.model, posts.folder / "elsewhere")
    assert metrics(posts.train("run", *options), "loss") == metrics(whole, "loss")
    assert "the model that it began as" in posts.refusal("run", *options, "train.steps=6")
    shutil.move(posts.folder / "elsewhere", posts.model)
    longer = posts.train("longer", *options, "train.steps=6")
    assert metrics(posts.train("run", *options, "train.steps=6"), "loss") == pytest.approx(
        metrics(longer, "loss"), abs=1e-5
    )


def test_a_resume_of_grpo_follows_a_moved_start_and_counts_its_tokens_on(posts):
    options = [*posts.options["grpo"], "grpo.kl_weight=0.1", "train.steps=4"]
    run = posts.train("run", *options, "--stop-at-step=2")
    assert "leaves 8 tokens" in posts.refusal("run", *options, "grpo.max_tokens=20")
    assert 'trained by "grpo"' in posts.refusal("run", *posts.options["dpo"])
    moved = shutil.move(posts.model, posts.folder / "moved")
    posts.train("run", *options, f"train.init_from={moved}", "grpo.samples=2")
    tokens = 0
    for step, line in enumerate(metrics(run)):
        asked = [row["prompt"][0]["content"] for row in posts.prompts[4 * step :][:4]]
        each = sum(len(f"u:{text}.a:") - 1 + line["completion_tokens"] for text in asked)
        tokens += each * (3 if step < 2 else 2)
        assert line["tokens"] == pytest.approx(tokens)
    shown = result_of("inspect", posts.folder / "prompts.jsonl", "--model", run)["rows"][0]
    assert shown["text"] == f"u:{posts.prompts[0]['prompt'][0]['content']}<|endoftext|>a:"


def test_a_sweep_compares_scores_and_finishes_points_that_stop_early(posts):
    file = write_sweep(posts.project, "grid: {optimizer.lr: [0, 1e-12]}")
    options = [*posts.options["grpo"], "data.validation_fraction=0.2", "train.eval_every=1"]
    results = result_of("sweep", file, *options, "train.steps=9", "train.patience=2")
    for point, summary in zip(results["points"], results["summary"], strict=True):
        assert (point["status"], point["steps"]) == ("finished", 3)
        last = metrics(posts.folder / "out" / point["folder"])[-1]
        assert point["val_score"] == summary["val_score"] == last["val_score"]
    assert ",val_loss,val_score," in (posts.folder / "out" / "results.csv").read_text()


def test_a_signal_during_sampling_ends_a_step_that_would_take_hours(posts):
    options = [*posts.options["grpo"], "train.steps=2"]
    run = posts.train("run", *options, "--stop-at-step=1")
    slow = ["grpo.samples=4096", "train.batch_size=2000", "train.generation_batch=1"]
    command = command_line(*posts.project.arguments("run", *options, *slow))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        try:
            assert any("holds from step 2" in line for line in job.stderr)
            job.send_signal(signal.SIGUSR1)
            assert job.wait(60) == 0
        finally:
            job.kill()
    assert newest_checkpoint(run).name == "step-00000001" and len(metrics(run)) == 1


def test_a_reference_that_was_computed_serves_only_the_same_command(posts):
    options = [*posts.options["dpo"], "train.steps=2"]
    expected = metrics(posts.train("whole", *options), "loss")
    options += ["checkpoint.keep=0"]
    assert result_of(*posts.project.arguments("run", *options), "--time-limit=0.001s")["step"] == 0
    table = posts.train("run", *options) / "reference.json"
    written = table.stat().st_mtime_ns
    assert metrics(posts.train("run", *options), "loss") == expected
    assert table.stat().st_mtime_ns == written
    posts.train("other", *options, f"train.init_from={posts.folder}/whole")
    assert metrics(posts.train("other", *options), "loss") == expected


def test_the_usual_shapes_of_a_pair_give_the_same_tokens(posts):
    def shown(row):
        file = write_rows(posts.folder / "shape.jsonl", [row])
        return conclave("inspect", file, "--model", run).stdout

    run = posts.train("run", *posts.options["dpo"], "train.steps=1")
    past = user("Hi") + assistant("Yes?") + user("Name a cat")
    whole = {"chosen": past + assistant("Tom"), "rejected": past + assistant("Rex")}
    expected = shown({"prompt": past, "chosen": assistant("Tom"), "rejected": assistant("Rex")})
    assert "Tom" in expected and "Rex" in expected
    assert shown(whole) == expected
    assert shown(whole | {"prompt": "Name a cat", "messages": whole["chosen"]}) == expected
    assert shown(whole | {"prompt": past}) == expected
    assert shown({side: whole[side][2:] for side in whole} | {"prompt": past[:2]}) == expected
    answers = {"chosen": assistant("Tom")[0], "rejected": assistant("Rex")[0]}
    assert shown(answers | {"conversations": past}) == expected
    texts = {"chosen": "Tom", "rejected": "Rex"}
    assert shown(texts | {"question": "A cat?"}) == shown(texts | {"prompt": user("A cat?")})
    assert shown({"chosen": "A cat: Zoë", "rejected": "A cat: Zoé"}) == shown(
        {"prompt": "A cat: Zo", "chosen": "ë", "rejected": "é"}
    )


def test_data_and_settings_that_do_not_suit_are_refused_by_name(posts):
    dpo, grpo = posts.options["dpo"], posts.options["grpo"]
    assert "chats.jsonl:1: DPO needs" in posts.refusal("run", "train.objective=dpo")
    assert "train.objective: dpo" in posts.refusal("run", dpo[1])
    assert "has no rows with chosen" in posts.refusal(
        "run", dpo[0], f"data.train={posts.project.text}"
    )
    assert "prompts.jsonl:1: the reward number needs" in posts.refusal(
        "run", *grpo, "grpo.reward=number"
    )
    assert "grpo.reward: expected" in posts.refusal("run", *grpo, "grpo.reward=length")
    assert "train.tokens" in posts.refusal("run", *grpo, "train.tokens=1000")
    assert "distill.teacher is required" in posts.refusal("run", "train.objective=distill")
    assert "needs train.objective" in posts.refusal("run", f"distill.teacher={posts.model}")
    other = ["train.objective=distill", f"distill.teacher={posts.folder}/without-tokenizer"]
    assert "another tokenizer" in posts.refusal("run", *other, "data.new_tokens=[<new>]")
    assert not (posts.folder / "run").exists()


def test_a_reward_program_that_fails_leaves_a_checkpoint_to_go_on_from(posts):
    options = [*posts.options["grpo"], "train.steps=4"]
    source = (posts.folder / "reward.py").read_text()
    whole = posts.train("whole", *options, ranks=2)
    failing = "enumerate(sys.stdin):\n        if n == 30: sys.exit('no more marks')"
    (posts.folder / "reward.py").write_text(
        source.replace("line in sys.stdin:", "n, line in " + failing)
    )
    log = conclave(*posts.project.arguments("run", *options), ranks=2, status=2).stderr
    assert "no more marks" in log
    assert "prompts.jsonl:11: the reward program ended with status 1" in log
    assert newest_checkpoint(posts.folder / "run").name == "step-00000002"
    (posts.folder / "reward.py").write_text(source)
    assert metrics(posts.train("run", *options, ranks=2), "reward") == metrics(whole, "reward")


def test_a_reward_function_for_trl_serves_through_the_shipped_script(posts):
    script = posts.folder / "trl-reward.py"
    conclave("init", "trl-reward", "--output", script)
    (posts.folder / "mine.py").write_text(
        "def marks(prompts, completions, level, **rest):\n"
        "    print('a remark')\n"
        "    assert prompts[0][0]['role'] == 'user' and completions[0][0]['role'] == 'assistant'\n"
        "    return level\n"
        "async def none(**rest):\n"
        "    return [None]\n"
    )
    rows = [row | {"level": level} for level, row in enumerate(posts.prompts)]
    reward = program(posts.folder, script.read_text(), posts.folder / "mine.py", "marks", "none")
    write_rows(posts.folder / "prompts.jsonl", rows)
    options = [
        *posts.options["grpo"],
        f"grpo.reward=[{json.dumps(reward)}, 'pattern:^']",
        "train.steps=2",
    ]
    run = posts.train("run", *options)
    assert metrics(run, "reward") == [2.5, 6.5]
    assert metrics(run, "flat_group_share") == [1, 1]
    assert metrics(run, "grad_norm") == [0, 0]


@pytest.mark.quick
def test_the_shipped_files_need_only_a_model_and_data(posts):
    teacher = posts.make_teacher()
    for name, rate, keys in [
        ("dpo", 1e-5, posts.options["dpo"][1:]),
        ("grpo", 1e-5, [posts.options["grpo"][1], "grpo.reward=pattern:[a-z] #?"]),
        ("distill", 2e-5, [f"data.train={posts.file}", f"distill.teacher={teacher}"]),
    ]:
        assert conclave("init", name).stdout == (ROOT / "configs" / f"{name}.yaml").read_text()
        arguments = ["train", name, f"train.init_from={posts.model}", *keys]
        first = result_of(*arguments, cwd=posts.folder)
        assert first["finished"]
        assert max(metrics(posts.folder / "runs" / name, "lr")) == pytest.approx(rate)
        assert result_of(*arguments, cwd=posts.folder)["step"] == first["step"]


def test_an_upcycled_student_starts_as_its_dense_teacher(project):
    posts = Posts(project, "llama", usual=True)
    options = ["train.objective=distill", f"distill.teacher={posts.model}", "moe.num_experts=4"]
    run = posts.train("run", *options, "train.steps=2", "optimizer.lr=1e-5", ranks=2)
    assert metrics(run, "loss") == pytest.approx([0, 0], abs=1e-3)
    assert len(metrics(run)[0]["expert_tokens"][0]) == 4


def test_a_resume_knows_its_teacher_by_its_weights(posts):
    teacher = posts.make_teacher()
    options = [*posts.options["distill"], "train.steps=3"]
    posts.train("run", *options, "--stop-at-step=1")
    moved = shutil.move(teacher, posts.folder / "moved")
    options.append(f"distill.teacher={moved}")
    posts.train("run", *options, "--stop-at-step=2")
    assert "changed" not in posts.project.log
    other = load(moved)
    other.lm_head.weight.data *= 2
    other.save_pretrained(moved)
    posts.train("run", *options)
    assert f"distill.teacher changed from {moved} (digest " in posts.project.log


def test_a_student_learns_its_teacher_on_plain_text(project):
    teacher = project.train("teacher", "train.steps=60")
    options = ["train.objective=distill", f"distill.teacher={teacher}", "moe.num_experts=3"]
    losses = metrics(project.train("run", *options, "train.steps=60", ranks=2), "loss")
    assert 0 < losses[-1] < losses[0] / 3
