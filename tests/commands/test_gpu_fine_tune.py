"""The README's fine-tune on the simulated GPU, and the micro-batch that fills a GPU."""

import json
import subprocess
from pydoc_data.topics import topics

import pytest
import yaml
from conftest import ROOT, assert_same_state, conclave, in_full, metrics, result_of, shared_file
from conversations import Chats
from simulator import BF16, assert_follows, simulated, warnings

SHORT = ["model.context_length=96", "train.epochs=null", "train.steps=4", "optimizer.eps=1e-3"]


@pytest.fixture
def chats(project):
    """Questions on Python, with answers of many lengths from its manual."""
    chats = Chats(project)
    answers = {name: " ".join(text.split("\n\n")[1].split()) for name, text in topics.items()}
    chats.write(
        [
            chats.row(f"{name[:12]}?", answer[: 5 + 7 * i % 50])
            for i, (name, answer) in enumerate(answers.items())
        ]
    )
    return chats


def fine_tune(chats, name, *options, ranks=4, **settings):
    """Returns the run's folder and its log."""
    run = chats.project.folder / name
    given = [f"train.init_from={chats.model}", f"data.train={chats.file}", f"output={run}"]
    done = conclave(
        "launch", "--ranks", ranks, "finetune", *given, *SHORT, *options, env=simulated(**settings)
    )
    return run, done.stderr


def micro_batch_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())["train"]["micro_batch_size"]


@pytest.mark.parametrize(
    ("family", "sm"),
    [("gpt_oss", 90), ("granitemoe", 80), in_full("gpt_oss", 80), in_full("granitemoe", 90)],
)
def test_it_takes_the_fast_paths_follows_the_cpu_and_chats(chats, family, sm):
    chats.make_model(family, usual=True, num_hidden_layers=2)
    cpu, _ = fine_tune(chats, "cpu", "parallel.device=cpu", "train.precision=fp32", ranks=1)
    _, log = fine_tune(chats, "gpu", "--stop-at-step=2", sm=sm)
    assert f"SM{sm}" in log and "with flash attention and CUTLASS experts" in log
    assert not [warning for warning in warnings(log) if "failed" in warning or "CUTLASS" in warning]
    gpu, log = fine_tune(chats, "gpu", sm=sm)
    assert "resuming from" in log
    assert_follows(gpu, cpu, 3e-2)
    assert metrics(gpu)[-1]["val_loss"] == pytest.approx(metrics(cpu)[-1]["val_loss"], 1e-2)

    def answers(*options):
        command = ["conclave", "chat", gpu, "--temperature=0", "--max-tokens=3", "--json"]
        done = subprocess.run(
            [*command, *options],
            input="assert?\nand a longer one?\n",
            env=simulated(sm=sm),
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return [json.loads(line)["tokens"] for line in done.stdout.splitlines()]

    assert [len(tokens) for tokens in answers()] == [3, 3]
    assert answers("--precision=fp32") == answers("--precision=fp32", "--device=cpu")
    scores = ["generate", gpu, "--prompt=u:a longer one?", "--max-tokens=3", "--logits"]
    on_gpu = result_of(*scores, "--temperature=0", env=simulated(sm=sm))
    prompt_only = result_of(*scores, "--temperature=0", "--precision=fp32", "--device=cpu")
    assert on_gpu["logits"][0] == pytest.approx(prompt_only["logits"][0], abs=0.15)


@pytest.mark.parametrize(("family", "sm"), [("gpt_oss", 80), in_full("granitemoe", 90)])
def test_reproducible_mode_gives_one_digest(chats, family, sm):
    chats.make_model(family, usual=True, num_hidden_layers=2)
    options = ["parallel.reproducible=true", "train.steps=3"]
    settings = {"sm": sm, "faults": "flash_atomics"}
    alone, log = fine_tune(chats, "alone", *options, ranks=1, **settings)
    assert "with flash attention and CUTLASS experts" in log
    fine_tune(chats, "many", *options, "--stop-at-step=1", **settings)
    many, _ = fine_tune(chats, "many", *options, "parallel.expert=2", **settings)
    assert_same_state(many, alone)
    assert result_of("inspect", many)["digest"] == result_of("inspect", alone)["digest"]


@pytest.mark.parametrize("fault", [in_full("flash_attention"), "flash_attention_backward"])
def test_padded_attention_takes_over_if_flash_attention_fails(chats, fault):
    chats.make_model("gpt_oss", usual=True, num_hidden_layers=2)
    healthy, _ = fine_tune(chats, "healthy", "train.steps=2", ranks=1)
    run, log = fine_tune(chats, "run", "train.steps=2", ranks=1, faults=fault)
    assert sum("packed flash attention failed" in warning for warning in warnings(log)) == 1
    assert "memory-efficient" in log
    assert_follows(run, healthy, 3e-2)


def test_an_open_micro_batch_fills_a_gpu_and_a_resume_keeps_it(project):
    settings = yaml.safe_load(project.config.read_text())
    del settings["train"]["micro_batch_size"]
    project.config.write_text(yaml.safe_dump(settings))
    options = [*BF16, "model.num_layers=1", "train.batch_size=12", "train.gpu_kernels=library"]
    stop = "--stop-at-step=1"

    def chosen(name, *more, ranks=1):
        return micro_batch_of(project.train(name, *options, *more, ranks=ranks, env=simulated()))

    assert chosen("one", stop) == 12
    assert "train.micro_batch_size is auto: 12" in project.log
    assert chosen("two", stop, ranks=2) == 6
    assert chosen("two", "--stop-at-step=2") == 6
    assert chosen("two", "--stop-at-step=3", "parallel.device=cpu") == 6
    assert "changed" not in project.log
    assert chosen("set", stop, "train.micro_batch_size=3") == 3
    for i, fixed in enumerate(["parallel.device=cpu", "parallel.reproducible=true"]):
        assert chosen(f"unset-{i}", stop, fixed) == 4
        assert chosen(f"auto-{i}", stop, fixed, "train.micro_batch_size=auto") == 1


def test_plan_chooses_the_largest_micro_batch_that_fits():
    model = f"train.init_from={shared_file('models/qwen3-30b-a3b')}"

    def plan(gpu, *options):
        options += ("model.context_length=1024",)
        found = result_of(
            "plan", ROOT / "configs" / "finetune.yaml", model, *options, "--ranks=1", "--gpu", gpu
        )
        assert found["fits"]
        return found["micro_batch_size"]

    assert plan("h200") == 4
    sizes = [plan(gpu, "train.batch_size=64", "train.recompute=true") for gpu in ("h100", "h200")]
    assert 1 <= sizes[0] < sizes[1] == 64
