"""`generate --prompts`, `eval --answers`, and what a fine-tune shows of its progress."""

import json
import math
import os
import shutil
import signal
import statistics
import subprocess

import pytest
import torch
from conftest import QWEN3, Project, command_line, conclave, in_full, metrics, refusal, result_of
from conversations import END
from posts import Posts, assistant, program, read_rows, user, write_rows
from published import UNUSUAL, make_published
from simulator import GPU, simulated, step_counts
from test_sharing import HYBRID

# The longest prompt and its completion cross into a second page of the cache.
PROMPTS = ["a", "the cat sees", "Zoë " * 18, "my aunt likes a dog", "Zoë"]
GREEDY = ["--temperature=0", "--max-tokens=12", "--precision=fp32"]


def generate(model, rows, *options, folder=None, **how):
    file = write_rows((folder or model.parent) / "rows.jsonl", rows)
    return read_rows(conclave("generate", model, "--prompts", file, *options, **how).stdout)


def plain(texts=PROMPTS):
    return [{"prompt": text} for text in texts]


def in_batches(model, folder, prompts=PROMPTS):
    """Greedy completions, which must be those that are made one at a time."""
    lines = generate(model, plain(prompts), *GREEDY, "--batch=2", folder=folder, ranks=2)
    alone = generate(model, plain(prompts), *GREEDY, "--batch=1", folder=folder)
    assert [line["tokens"] for line in lines] == [line["tokens"] for line in alone]
    return [
        (line, [*text.encode(), *line["tokens"]]) for text, line in zip(prompts, lines, strict=True)
    ]


def assert_greedy(line, logits):
    """`logits` are the reference's, after each token of the prompt and the completion."""
    count = len(line["tokens"])
    best = logits[-count - 1 :].log_softmax(1).max(1)
    assert line["tokens"] == best.indices[:count].tolist()
    assert line["log_probs"] == pytest.approx(best.values[:count].tolist(), abs=1e-4)
    assert line["ended"] == (count < 12) and (count == 12 or best.indices[count] == END)


@pytest.mark.parametrize("family", UNUSUAL)
def test_batched_completions_are_those_of_transformers(project, family):
    model = make_published(family, project.folder / "hf", max_position_embeddings=128)
    for line, ids in in_batches(project.folder / "hf", project.folder):
        assert_greedy(line, model(torch.tensor([ids])).logits[0])


@pytest.fixture(scope="module")
def hybrids(tmp_path_factory):
    """Between them they have every kind of cache."""
    project = Project(tmp_path_factory.mktemp("hybrids"))
    common = [*QWEN3, "model.context_length=240", "train.steps=3", "train.batch_size=2"]
    latent = ["model.qk_norm=false", "model.num_kv_heads=4", "model.kv_rank=12", "model.rope_dim=4"]
    return {
        "recurrent": project.train("recurrent", *common, *HYBRID),
        "latent": project.train("latent", *common, *latent, "model.sliding_window=101"),
    }


@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        ("recurrent", "bf16"),
        ("latent", "fp32"),
        in_full("recurrent", "fp32"),
        in_full("latent", "bf16"),
    ],
)
def test_reproducible_completions_depend_on_no_batch_ranks_or_threads(
    hybrids, tmp_path, kind, precision
):
    def lines(rows, samples, batch, ranks=1, threads=1):
        options = [f"--samples={samples}", f"--batch={batch}", f"--precision={precision}"]
        how = {"ranks": ranks, "env": os.environ | {"OMP_NUM_THREADS": str(threads)}}
        options += ["--reproducible", "--max-tokens=120", "--temperature=1"]
        return generate(hybrids[kind], rows, *options, folder=tmp_path, **how)

    expected = lines(plain(), 3, 1)
    assert [(line["row"], line["sample"]) for line in expected] == [divmod(i, 3) for i in range(15)]
    assert len({line["text"] for line in expected}) == 15
    for batch, ranks, threads in [(64, 1, 2), (5, 2, 1), (2, 3, 1), (7, 4, 1)]:
        assert lines(plain(), 3, batch, ranks, threads) == expected
    assert lines(plain()[:2], 1, 8) == expected[0:6:3]


@pytest.mark.parametrize("ranks", [1, 3])
def test_mpirun_mixes_no_part_of_a_long_line_into_the_log(hybrids, tmp_path, ranks):
    options = ["--samples=64", "--max-tokens=200", "--temperature=1"]
    rows = write_rows(tmp_path / "rows.jsonl", plain(["a"]))
    command = ["mpirun", "-n", str(ranks), "conclave", "generate", hybrids["latent"], *options]
    done = subprocess.run(
        [*command, "--prompts", rows], capture_output=True, text=True, timeout=120, check=True
    )
    assert [line["sample"] for line in read_rows(done.stdout)] == list(range(64))
    assert "{" not in done.stderr and "64 completions" in done.stderr


@pytest.mark.parametrize("kind", ["recurrent", "latent"])
def test_a_simulated_gpu_writes_what_a_cpu_does_with_launches_that_do_not_grow(
    hybrids, tmp_path, kind
):
    def on_gpu(samples):
        counts = tmp_path / f"counts-{samples}"
        how = {"folder": tmp_path, "env": simulated(CONCLAVE_SIMULATED_COUNTS=str(counts))}
        lines = generate(hybrids[kind], plain()[2:], *options, f"--samples={samples}", **how)
        return lines, sum(place["launches"] for place in step_counts(counts, 3).values())

    options = ["--max-tokens=8", "--top-p=0.9", "--top-k=40", "--precision=fp32"]
    lines, _ = on_gpu(2)
    expected = generate(hybrids[kind], plain()[2:], *options, "--samples=2", folder=tmp_path)
    for ours, theirs in zip(lines, expected, strict=True):
        assert ours["tokens"] == theirs["tokens"]
        assert ours["log_probs"] == pytest.approx(theirs["log_probs"], abs=1e-4)
    options += ["--precision=bf16"]
    options.remove("--precision=fp32")
    assert on_gpu(1)[1] == on_gpu(6)[1]


def test_verify_checks_what_holds_of_generation_on_a_gpu(project):
    options = [*GPU, *QWEN3, *HYBRID, "parallel.reproducible=true", "train.precision=bf16"]
    arguments = [*project.arguments("run", *options)[1:], "--steps=1"]
    log_probs, samples = result_of("verify", *arguments, ranks=2, env=simulated())["checks"][-2:]
    assert log_probs["check"] == "log-probs" and log_probs["difference"] < 0.02
    assert (samples["check"], samples["difference"], samples["limit"]) == ("samples", 0, 0)


@pytest.fixture
def posts(project):
    return Posts(project)


@pytest.mark.quick
def test_each_shape_of_row_reaches_the_model_as_in_training(posts):
    rows = [
        {"prompt": "u:Hi<|endoftext|>a:"},
        {"prompt": user("Hi")},
        {"messages": user("Hi")},
        {"messages": user("Hi") + assistant("Hello")},
        {"Question": "Hi", "answer": 4},
        {"instruction": "Hi", "output": "Hello"},
    ]
    lines = generate(posts.model, rows, *GREEDY)
    assert len({line["text"] for line in lines}) == 1
    assert list(lines[0]) == ["row", "sample", "text", "tokens", "log_probs", "ended"]
    single = result_of("generate", posts.model, "--prompt", rows[0]["prompt"], "--max-tokens=9")
    assert generate(posts.model, rows[:1], "--max-tokens=9")[0]["tokens"] == single["tokens"]
    assert generate(posts.model, rows[:1], "--max-tokens=0")[0]["tokens"] == []
    (full,) = generate(posts.model, plain(["a" * 62]), *GREEDY)
    assert (len(full["tokens"]), full["ended"]) == (3, False)


def test_a_bad_row_is_named_before_any_work(posts):
    file = write_rows(posts.folder / "rows.jsonl", [*plain(["a", "b" * 65, "c"]), {"text": "d"}])
    done = conclave("generate", posts.model, "--prompts", file, status=2)
    assert done.stdout == "" and "rows.jsonl:2: this prompt has 65 tokens" in done.stderr
    done = conclave("generate", posts.model, "--prompts", file, "--skip-bad-rows", *GREEDY)
    assert [line["row"] for line in read_rows(done.stdout)] == [0, 2]
    assert "skipped 2 bad rows" in done.stderr
    assert "has no prompts" in refusal("generate", posts.model, "--prompts", write_rows(file, []))


def test_a_file_that_is_interrupted_is_whole_so_far(posts):
    file = write_rows(posts.folder / "rows.jsonl", plain(["the cat"] * 50_000))
    command = command_line("generate", posts.model, "--prompts", file)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        first = job.stdout.readline()
        job.send_signal(signal.SIGINT)
        lines = read_rows(first + job.stdout.read())
    assert [line["row"] for line in lines] == list(range(len(lines))) and len(lines) < 50_000


def test_scores_are_those_of_the_completions(posts):
    teacher = posts.make_teacher()
    rows = plain([f"row {index}" for index in range(20)])
    options = ["--samples=3", "--temperature=1", "--max-tokens=4"]

    def passes(model):
        texts = [line["text"] for line in generate(model, rows, *options)]
        hits = [any("a" <= letter <= "z" for letter in text) for text in texts]
        return [sum(hits[first : first + 3]) for first in range(0, 60, 3)]

    ours, theirs = passes(posts.model), passes(teacher)
    asked = ["eval", posts.model, "--answers", posts.folder / "rows.jsonl", "--samples=3"]
    asked += ["--max-tokens=4", "--reward", "pattern:[a-z]", "--against", teacher]
    result = result_of(*asked, ranks=2)
    assert (result["rows"], result["score"]) == (20, pytest.approx(sum(ours) / 60))
    assert result["standard_error"] == pytest.approx(statistics.stdev(ours) / 3 / math.sqrt(20))
    assert result["pass_at"] == pytest.approx(
        {
            str(k): statistics.mean(1 - math.comb(3 - n, k) / math.comb(3, k) for n in ours)
            for k in (1, 2, 3)
        }
    )
    assert result["against"]["score"] == pytest.approx(sum(theirs) / 60)
    differences = [(a - b) / 3 for a, b in zip(ours, theirs, strict=True)]
    mean, reach = (
        statistics.mean(differences),
        2.093024 * statistics.stdev(differences) / math.sqrt(20),
    )
    assert result["difference"]["interval"] == pytest.approx([mean - reach, mean + reach], abs=1e-4)
    assert "with 95% confidence" in conclave(*asked).stdout


def test_exact_compares_with_the_rows_reference(posts):
    (line,) = generate(posts.model, [{"prompt": user("Hi")}], *GREEDY)
    rows = [
        {"prompt": user("Hi"), "answer": f" {line['text']}\n"},
        {"messages": user("Hi") + assistant(line["text"])},
        {"question": "Hi", "answer": "something else"},
    ]
    file = write_rows(posts.folder / "rows.jsonl", rows)
    assert result_of("eval", posts.model, "--answers", file, *GREEDY)["score"] == 2 / 3
    write_rows(file, [*rows, {"prompt": "Hi"}])
    assert "rows.jsonl:4: the reward exact needs" in refusal("eval", posts.model, "--answers", file)


@pytest.mark.parametrize(
    ("on_third", "message"),
    [
        ("sys.exit(3)", "ended with status 3"),
        ("time.sleep(60)", "wrote no line for 2 s"),
        ("print('fine')", 'wrote "fine'),
        ("print('nan')", 'wrote "nan'),
        ("sys.stdout.write('1\\n2\\n')", 'wrote "1\\n2'),
    ],
)
def test_a_faulty_program_ends_the_command_with_the_rows_line(posts, on_third, message):
    file = write_rows(posts.folder / "rows.jsonl", plain(["a", "b", "c", "d"]))
    source = f"for n, line in enumerate(sys.stdin):\n    {on_third} if n == 2 else print(1)"
    options = ["--reward", program(posts.folder, source), "--reward-timeout=2", *GREEDY]
    error = refusal("eval", posts.model, "--answers", file, *options, ranks=2)
    assert f"rows.jsonl:3: the reward program {message}" in error


def test_a_line_too_many_is_found_however_late_it_comes(posts):
    file = write_rows(posts.folder / "rows.jsonl", plain(["a", "b"]))
    source = "for line in sys.stdin:\n    print(82); time.sleep(0.1); print(1)"
    options = ["--reward", program(posts.folder, source), *GREEDY]
    assert "must write one line" in refusal("eval", posts.model, "--answers", file, *options)


def test_a_program_gets_the_row_as_data(posts):
    row = {"prompt": "a", "Level": [1, {"b": None}], "answer": "$(touch made); `x` \n'\"" * 9000}
    file = write_rows(posts.folder / "rows.jsonl", [row])
    kept = posts.folder / "a file.json"
    source = "open(sys.argv[1], 'w').write(input()); print(-2.5e0)"
    asked = ["eval", posts.model, "--answers", file, *GREEDY, "--reward"]
    assert result_of(*asked, program(posts.folder, source, kept), cwd=posts.folder)["score"] == -2.5
    given, (line,) = json.loads(kept.read_text()), generate(posts.model, [row], *GREEDY)
    assert given.items() >= row.items() and not (posts.folder / "made").exists()
    assert (given["completion"], given["completion_ids"]) == (line["text"], line["tokens"])
    assert "cannot start no-such-program" in refusal(*asked, "command:no-such-program")
    assert "No shell runs it" in refusal(*asked, "command:cat | wc")
    assert "cannot use the pattern" in refusal(*asked, "pattern:(")


def test_a_fine_tune_validates_from_step_0_with_the_scores_of_eval(posts):
    questions = write_rows(posts.folder / "quiz.jsonl", posts.prompts)
    held_out = write_rows(posts.folder / "held.jsonl", posts.rows[:5])
    options = [f"data.answers={questions}", "answers.reward=pattern:^[a-f]", "answers.max_tokens=5"]
    run = posts.train("run", *options, f"data.validation={held_out}", "optimizer.lr=0.02", ranks=2)
    start, end = metrics(run)[0]["at_start"], metrics(run)[-1]
    for model, fields in [(posts.model, start), (run, end)]:
        scoring = ["--answers", questions, "--reward=pattern:^[a-f]", "--max-tokens=5"]
        result = result_of("eval", model, *scoring, "--data", held_out, "--precision=fp32")
        assert fields["val_score"] == fields["answers"]["quiz"]["score"] == result["score"]
        assert fields["val_loss"] == pytest.approx(result["loss"])
        assert [sample["prompt"][:2] for sample in fields["samples"]] == ["u:"] * 3
    assert start["step"] == 0 and start["val_score"] < end["val_score"]
    assert "step 0  val_loss" in posts.project.log


def test_a_run_keeps_its_best_checkpoint_and_stops_early(posts):
    held_out = write_rows(posts.folder / "held.jsonl", posts.rows[4:])
    posts.write(posts.rows[:4])
    options = [f"data.validation={held_out}", "train.steps=200", "train.eval_every=2"]
    options += ["checkpoint.keep_best=true", "checkpoint.keep=1", "checkpoint.every=1"]
    options += ["train.patience=3", "optimizer.lr=0.02"]
    whole = result_of(*posts.project.arguments("whole", *options))
    losses = {line["step"]: line["val_loss"] for line in metrics(posts.folder / "whole")[1::2]}
    best = min(losses, key=losses.get)
    assert (whole["best_step"], whole["step"], whole["finished"]) == (best, best + 6, True)
    assert result_of("eval", whole["best"])["loss"] == pytest.approx(losses[best])
    kept = sorted(path.name for path in (posts.folder / "whole" / "checkpoints").iterdir())
    assert kept == [f"step-{step:08}" for step in (best, best + 6)]
    assert len(metrics(posts.folder / "whole")[-1]["samples"]) == 3

    posts.train("run", *options, f"--stop-at-step={best + 3}")
    for _ in range(2):
        again = result_of(*posts.project.arguments("run", *options))
        assert (again["best_step"], again["step"]) == (best, best + 6)
    assert "needs a validation" in posts.refusal("other", "train.patience=1")


def test_the_best_is_a_checkpoint_that_is_there_and_was_measured_alike(posts):
    def best_of(*changes):
        result = result_of(*posts.project.arguments("run", *options, *changes))
        assert (run / "best").resolve().name == f"step-{result['best_step']:08}"
        return result["best_step"], result["step"]

    run, held_out = posts.folder / "run", write_rows(posts.folder / "held.jsonl", posts.rows[20:])
    options = [f"data.validation={held_out}", "train.eval_every=1"]
    options += ["checkpoint.every=1", "checkpoint.keep=2"]
    posts.train("run", *options, "train.steps=3")
    posts.train("run", *options, "train.steps=5", "optimizer.lr=3")
    options += ["checkpoint.keep_best=true"]
    assert best_of("train.steps=6", "optimizer.lr=3")[0] > 3  # whose checkpoint is gone

    shutil.rmtree(run)
    assert best_of("train.steps=3") == (3, 3)
    shutil.rmtree(run / "checkpoints" / "step-00000003")
    assert best_of("train.steps=3", "optimizer.lr=3") == (2, 3)
    adapter = posts.train("adapter", f"train.init_from={run}/best/", "lora.rank=2", "train.steps=1")
    other = write_rows(posts.folder / "other.jsonl", posts.rows[:3])
    changes = [f"data.validation={other}", "optimizer.lr=0", "train.patience=2", "train.steps=9"]
    assert best_of(*changes, "--stop-at-step=5") == (4, 5)
    assert best_of(*changes) == (4, 6)
    conclave("generate", adapter, "--prompt=a")  # its base is where the link led at first
