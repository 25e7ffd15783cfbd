"""A Hugging Face `Trainer` as a benchmark: `kenian run SPEC --plugin examples/my_trainer.py`."""

import tempfile
from pydoc_data.topics import topics

from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from kenian_workers import register_training


@register_training("my-trainer", rates=[1e-3, 1e-2], steps=100)
def train(trial, width=32):
    text = list(topics["specialnames"].encode())
    windows = [text[start : start + 32] for start in range(0, len(text) - 32, 32)]
    rows = [{"input_ids": window, "labels": window} for window in windows]
    special_tokens = {"bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=256, n_embd=width, n_layer=1, n_head=2, **special_tokens)
    )
    with tempfile.TemporaryDirectory() as output_directory:
        options = {"max_steps": trial.steps, "seed": trial.seed, "save_strategy": "no"}
        use_cpu = trial.device.type == "cpu"
        arguments = TrainingArguments(output_directory, use_cpu=use_cpu, **options)
        optimizers = trial.build_optimizer(model), None
        trainer = Trainer(model, arguments, train_dataset=rows[200:], optimizers=optimizers)
        trainer.train()
        held_out = {"validation": rows[:100], "test": rows[100:200]}
        return {name: trainer.evaluate(split)["eval_loss"] for name, split in held_out.items()}
