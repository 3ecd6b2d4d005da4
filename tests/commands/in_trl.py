"""Usage: in_trl.py JOBS, for test_post_training.py. Trains with TRL's trainers, on given tokens.

It prints each step's metrics, and saves each trained model.
"""

import json
import sys
from pathlib import Path

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def share_of_letters(completion_ids, **_):
    return [sum(97 <= token < 123 for token in ids) / len(ids) for ids in completion_ids]


def make_trainer(job):
    common = {
        "output_dir": job["output"],
        "max_steps": 4,
        "per_device_train_batch_size": job["batch"],
        "learning_rate": 0.003,
        "lr_scheduler_type": "constant",
        "adam_beta2": 0.95,
        "adam_epsilon": 1e-3,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
    } | job["settings"]
    parts = {
        "model": load(job["model"]),
        "train_dataset": Dataset.from_list(job["rows"]),
        "processing_class": AutoTokenizer.from_pretrained(job["model"], pad_token="<|endoftext|>"),
    }
    if job["objective"] == "dpo":
        settings = trl.DPOConfig(
            **common, router_aux_loss_coef=0, train_sampling_strategy="sequential"
        )
        return trl.DPOTrainer(args=settings, ref_model=load(job["model"]), **parts)
    steps = iter(job["completions"])
    if job["objective"] == "grpo":
        settings = trl.GRPOConfig(**common, router_aux_loss_coef=0, shuffle_dataset=False)
        trainer = trl.GRPOTrainer(args=settings, reward_funcs=share_of_letters, **parts)
        if trainer.ref_model:
            trainer.ref_model.set_experts_implementation("eager")
        trainer._generate_single_turn = lambda *_: (next(steps), None, None)
    else:
        settings = trl.DistillationConfig(**common, shuffle_dataset=False)
        trainer = trl.DistillationTrainer(
            args=settings, teacher_model=load(job["teacher"]), **parts
        )
        trainer._generate_single_turn = lambda *_: next(steps)
    return trainer


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    logs = {}
    for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
        trainer = make_trainer(job)
        trainer.train()
        trainer.model.save_pretrained(job["output"])
        logs[name] = trainer.state.log_history[:4]
    print(json.dumps(logs), file=answers)
