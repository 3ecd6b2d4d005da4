"""A second command on a run's folder goes on with that run, or says why it will not."""

import itertools
import json
import math
import random
import shutil
import subprocess

import pytest
from conftest import command_line, conclave, in_full, metrics, newest_checkpoint, refusal, result_of
from conversations import Chats, loss_of_rows
from faults import contents


class Pair(Chats):
    """Two files and two models. At a rate of 0, a step's loss tells which rows it has read."""

    def __init__(self, project):
        super().__init__(project)
        self.folder, every_row = project.folder, self.rows
        self.rows_of, self.losses = {}, {}
        for name, rows in {"a": every_row[:7], "b": every_row[7:12]}.items():
            self.file = self.folder / f"{name}.jsonl"
            self.write(rows)
            self.rows_of[name] = self.tokens()
        for family in ("mixtral", "llama"):
            self.model = self.folder / family
            model = self.make_model(family)
            shutil.rmtree(self.folder / "without-tokenizer")
            self.losses[family] = {
                (name, i): (loss_of_rows(model, [row]).item(), sum(row[1]))
                for name, rows in self.rows_of.items()
                for i, row in enumerate(rows)
            }
        project.config.write_text(
            "train: {init_from: mixtral, log_every: 1, batch_size: 2, precision: fp32}\n"
            "data: {train: a.jsonl, validation_fraction: 0}\nmodel: {context_length: 64}\n"
            "optimizer: {lr: 0}\nparallel: {device: cpu}\n"
        )
        self.run = self.folder / "runs" / project.config.stem

    def start(self, *overrides, ranks=1):
        return subprocess.run(
            command_line("train", self.project.config, *overrides, ranks=ranks),
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def train_here(self, *overrides):
        return conclave("train", self.project.config, *overrides, cwd=self.folder).stderr

    def refusal_here(self, *overrides):
        before = contents(self.run)
        message = refusal("train", self.project.config, *overrides, cwd=self.folder)
        assert contents(self.run) == before
        return message

    def rows_read(self, lines, batch, family="mixtral"):
        losses, found = self.losses[family], []
        for line in lines:
            (rows,) = (
                rows
                for rows in itertools.combinations_with_replacement(losses, batch)
                if sum(losses[row][1] for row in rows) == line["trained_tokens"]
                and math.isclose(
                    sum(math.prod(losses[row]) for row in rows) / line["trained_tokens"],
                    line["loss"],
                    abs_tol=1e-5,
                )
            )
            found += rows
        return found


@pytest.fixture
def pair(project):
    return Pair(project)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("stop", [[], ["--stop-at-step=2"]])
def test_other_data_or_another_model_is_refused_with_the_cure(pair, rank, stop):
    same = [f"lora.rank={rank}"]
    pair.train_here(*same, *stop)
    message = pair.refusal_here(*same, "data.train=b.jsonl")
    assert "holds a run on other data" in message
    assert "another folder" in message and "output=runs/tiny" in message
    for named in ([], ["output=runs/tiny"]):
        assert "train.init_from is llama" in pair.refusal_here(
            *same, *named, "train.init_from=llama"
        )
    shutil.copy(pair.folder / "a.jsonl", pair.folder / "copy.jsonl")
    shutil.copytree(pair.folder / "mixtral", pair.folder / "twin")
    pair.train_here(*same, "data.train=copy.jsonl", "train.init_from=twin")
    shutil.copy(pair.folder / "b.jsonl", pair.folder / "copy.jsonl")
    assert "holds a run on other data" in pair.refusal_here(*same, "data.train=copy.jsonl")


@pytest.mark.parametrize("shuffle", ["true", "false"])
@pytest.mark.parametrize("way", ["output=runs/tiny", "train.branch_from=runs/tiny"])
@pytest.mark.quick
def test_a_run_that_is_named_goes_on_to_read_the_other_data_whole(pair, shuffle, way):
    same = [f"data.shuffle={shuffle}", "train.batch_size=1"]
    pair.train_here(*same)
    pair.train_here(*same, "data.train=b.jsonl", "output=branch", way)
    run = pair.run if way.startswith("output") else pair.folder / "branch"
    read = pair.rows_read([line for line in metrics(run) if line["step"] > 7], 1)
    assert sorted(read) == [("b", i) for i in range(5)]


def test_a_branch_is_not_taken_for_one_from_another_point(project):
    trunk = project.train("trunk", "checkpoint.keep_every=2")
    first, second = (f"train.branch_from={trunk}/checkpoints/step-0000000{n}" for n in (2, 4))
    project.train("branch", first, "--stop-at-step=6")
    assert "branched from" in project.refusal("branch", second, ranks=2)
    shutil.move(trunk, project.folder / "moved")
    assert "branched from" in project.refusal("branch", second.replace("trunk/", "moved/"))
    assert metrics(project.train("branch", first.replace("trunk/", "moved/")), "step")[-1] == 10


def test_longer_rows_are_refused_with_a_cure_that_works(pair):
    pair.train_here("model.context_length=null", "--stop-at-step=1")
    pair.file = pair.folder / "long.jsonl"
    pair.write([pair.row("q" * 40, "a" * 18)] * 2)
    other = ["model.context_length=null", "data.train=long.jsonl"]
    assert pair.refusal_here(*other).endswith("also set train.init_from=runs/tiny")
    pair.train_here(*other, "output=second", "train.init_from=runs/tiny")


def test_another_held_out_share_does_not_start_the_data_again(pair):
    pair.train_here("train.batch_size=1", "data.validation_fraction=0.3", "--stop-at-step=4")
    log = pair.train_here("train.batch_size=1", "data.validation=b.jsonl")
    assert "only the share that is held out" in log
    assert metrics(pair.run, "step")[-1] == len(pair.rows_of["a"])


def test_a_finished_run_does_not_claim_other_data(pair):
    pair.train_here("train.steps=2")
    message = pair.refusal_here("train.steps=2", "data.train=b.jsonl", "output=runs/tiny")
    assert "would read none of it. Raise train.steps" in message


@pytest.mark.parametrize("length", ["train.epochs=3", "train.tokens"])
@pytest.mark.parametrize(("first", "second"), [(1, 3), (3, 1)])
def test_another_batch_still_reads_the_whole_length_and_decays(pair, length, first, second):
    if length == "train.tokens":
        length += f"={3 * sum(len(ids) - 1 for ids, _ in pair.rows_of['a'])}"
    same = [length, "optimizer.lr=1e-20"]
    pair.train_here(*same, f"train.batch_size={first}", "--stop-at-step=3")
    pair.train_here(*same, f"train.batch_size={second}")
    lines = metrics(pair.run)
    read = pair.rows_read(lines[:3], first) + pair.rows_read(lines[3:], second)
    assert sorted(read) == sorted([("a", i) for i in range(7)] * 3)
    assert lines[-1]["lr"] == pytest.approx(1e-21, rel=0.2, abs=0)


def test_a_checkpoint_that_an_adapter_rests_on_survives(project):
    keep = ["checkpoint.every=1", "checkpoint.keep=1"]
    base = project.train("pre", *keep, "--stop-at-step=2")
    rested_on = newest_checkpoint(base)
    adapter = project.train("lora", f"train.init_from={base}", "lora.rank=2", "train.steps=3")
    loss = result_of("eval", adapter)["loss"]
    project.train("pre", *keep)
    assert sorted(base.glob("checkpoints/step-*")) == [rested_on, newest_checkpoint(base)]
    assert result_of("eval", adapter)["loss"] == loss


def draw_command(draw, like=None):
    choices = {
        "files": ["a", "b", "ab", "ba"],
        "weights": [None, None, (1, 2), (3, 1)],
        "batch": [1, 2, 3],
        "length": ["train.epochs=1", "train.epochs=2", "train.steps=5", "train.steps=9"],
        "model": ["mixtral"] * 4 + ["llama"],
        "ranks": [1, 1, 1, 2],
        "is_named": [False, True, True],
    }
    fresh = {key: draw.choice(values) for key, values in choices.items()}
    changed = draw.sample(sorted(choices), 3)
    return like | {key: fresh[key] for key in changed} if like else fresh


def overrides_of(command):
    files, weights = command["files"], command["weights"]
    return [
        f"data.train=[{', '.join(f'{name}.jsonl' for name in files)}]",
        *([f"data.weights={list(weights[: len(files)])}"] if weights else []),
        f"train.batch_size={command['batch']}",
        f"train.init_from={command['model']}",
        command["length"],
        *(["output=runs/tiny"] if command["is_named"] else []),
        "--json",
    ]


@pytest.mark.parametrize("seed", [in_full(0), 1])
def test_any_second_command_is_refused_or_reads_what_it_reports(pair, seed):
    draw, outcomes = random.Random(seed), set()
    for _ in range(8):
        shutil.rmtree(pair.run, ignore_errors=True)
        first = draw_command(draw)
        second = draw_command(draw, first)
        case = (first, second)
        pair.train_here(*overrides_of(first), *draw.choice([[], ["--stop-at-step=2"]]))
        before, steps = contents(pair.run), len(metrics(pair.run))
        done = pair.start(*overrides_of(second), ranks=second["ranks"])
        outcomes.add(done.returncode)
        has_other_files = set(first["files"]) != set(second["files"])
        if first["model"] != second["model"] or (has_other_files and not second["is_named"]):
            assert done.returncode == 2, case
        if done.returncode != 0:
            assert done.returncode == 2 and "output" in done.stderr, (case, done.stderr)
            assert first | {"batch": 0, "ranks": 0} != second | {"batch": 0, "ranks": 0}
            assert contents(pair.run) == before, case
            continue

        lines, result = metrics(pair.run), json.loads(done.stdout)
        assert result["finished"] and result["step"] == len(lines), case
        earlier = pair.rows_read(lines[:steps], first["batch"], first["model"])
        later = pair.rows_read(lines[steps:], second["batch"], second["model"])
        assert {name for name, _ in later} <= set(second["files"]), case
        assert later or not has_other_files, case
        key, length = second["length"].split("=")
        if key == "train.steps":
            assert len(lines) == max(int(length), steps), case
            continue
        # Rows of the first command count where it read the same source.
        wanted = int(length) * sum(len(pair.rows_of[name]) for name in second["files"])
        counted = [row for row in earlier if row[0] in second["files"]] + later
        assert len(counted) >= wanted, case
        assert len(later) < wanted + second["batch"], case
        if not second["weights"]:
            least = {(name, i) for name in second["files"] for i in range(len(pair.rows_of[name]))}
            assert set(counted) == least, case
    assert outcomes == {0, 2}
