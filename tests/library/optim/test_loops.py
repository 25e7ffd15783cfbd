"""A tiny Llama in third-party training loops, against a plain loop with the same probes."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from kenian import Kenian
from tests.library.optim.training import ANY_LOSS, flatten_tensors

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
lightning = pytest.importorskip("lightning")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]

STEPS, MICRO_BATCHES, MAX_GRAD_NORM = 6, 2, 0.5
parametrize_gate_and_precision = pytest.mark.parametrize(
    ("gate", "bf16"), [("none", False), ("auto", True)]
)


@pytest.fixture(autouse=True)
def _reset_accelerate(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # Trainer writes it
    yield
    accelerate.state.AcceleratorState._reset_state(True)


def make_llama(gate, checkpointing=False, **settings):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=17,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    settings = {"probe_interval": 2, "gate": gate, **ANY_LOSS, **settings}
    return model, Kenian(model.parameters(), 0.01, eps=1e-4, **settings)


def make_batches():
    """Return two batches of 12 sequences, padded to unequal lengths, repeated for every step."""
    generator, batches = torch.Generator().manual_seed(0), []
    for width in (6, 4):
        tokens = torch.randint(17, (12, width), generator=generator)
        mask = torch.arange(width) < torch.randint(2, width + 1, (12, 1), generator=generator)
        labels = tokens.where(mask, -100)
        batches.append({"input_ids": tokens, "attention_mask": mask.long(), "labels": labels})
    return batches * STEPS


def run_plain_loop(gate, bf16, by_tokens=False, **settings):
    """Trainer weights micro-batches by token count; Accelerate and Lightning, equally."""
    (model, optimizer), micro_batches = make_llama(gate, **settings), make_batches()[:MICRO_BATCHES]
    token_count = sum((batch["labels"][:, 1:] != -100).sum() for batch in micro_batches)
    for _ in range(STEPS):
        optimizer.zero_grad()
        for batch in micro_batches:
            with torch.autocast("cpu", enabled=bf16):
                loss = model(**batch, num_items_in_batch=token_count if by_tokens else None).loss
            (loss if by_tokens else loss / MICRO_BATCHES).backward()
            optimizer.probe(model, None, {name: values[:3] for name, values in batch.items()})
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
    return flatten_tensors(model.parameters())


def assert_matches(model, optimizer, run_reference):
    """Assert that the distance to `run_reference()` is below 0.1% of the correction's norm."""
    expected = run_reference()
    correction = (expected - run_reference(correction_cap=0)).norm()
    assert (flatten_tensors(model.parameters()) - expected).norm() < 1e-3 * correction
    assert (optimizer.probe_route, optimizer.diagnostics().probes) == ("taylor", 3)


@parametrize_gate_and_precision
def test_the_hugging_face_trainer_matches_and_resumes(gate, bf16, tmp_path):
    def run_training(**resume):
        model, optimizer = make_llama(gate)
        optimizer.attach(model)
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=STEPS,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=MICRO_BATCHES,
            gradient_checkpointing=True,
            max_grad_norm=MAX_GRAD_NORM,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            save_steps=3,
            bf16=bf16,
            use_cpu=True,
            disable_tqdm=True,
        )
        transformers.Trainer(
            model,
            arguments,
            data_collator=lambda rows: rows[0],
            train_dataset=make_batches(),
            optimizers=(optimizer, None),
        ).train(**resume)
        return model, optimizer

    model, optimizer = run_training()
    assert_matches(model, optimizer, partial(run_plain_loop, gate, bf16, by_tokens=True))
    resumed, _ = run_training(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert torch.equal(flatten_tensors(resumed.parameters()), flatten_tensors(model.parameters()))


def compute_smoothed_loss(outputs, labels, num_items_in_batch=None):
    logits, labels = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    if num_items_in_batch is None:
        return functional.cross_entropy(logits, labels, label_smoothing=0.2)
    total = functional.cross_entropy(logits, labels, label_smoothing=0.2, reduction="sum")
    return total / num_items_in_batch


def train_with_smoothed_loss(gate, **settings):
    (model, optimizer), micro_batches = make_llama(gate, **settings), make_batches()[:MICRO_BATCHES]
    token_count = sum((batch["labels"][:, 1:] != -100).sum() for batch in micro_batches)
    all_labels = [batch.pop("labels") for batch in micro_batches]
    for _ in range(STEPS):
        optimizer.zero_grad()
        for inputs, labels in zip(micro_batches, all_labels, strict=True):
            compute_smoothed_loss(model(**inputs), labels, token_count).backward()
            rows = {name: values[:3] for name, values in inputs.items()}
            optimizer.probe(model, compute_smoothed_loss, (rows, labels[:3]))
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
    return flatten_tensors(model.parameters())


@pytest.mark.parametrize(("gate", "is_function"), [("none", False), ("auto", True)])
def test_the_trainer_probes_its_smoothed_or_custom_loss(gate, is_function, tmp_path):
    model, optimizer = make_llama(gate)
    optimizer.attach(model)
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=STEPS,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=MICRO_BATCHES,
        max_grad_norm=MAX_GRAD_NORM,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        label_smoothing_factor=0.0 if is_function else 0.2,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        data_collator=lambda rows: dict(rows[0]),
        train_dataset=make_batches(),
        optimizers=(optimizer, None),
        compute_loss_func=compute_smoothed_loss if is_function else None,
    )
    loss_functions = trainer.label_smoother, trainer.compute_loss_func
    trainer.train()
    assert_matches(model, optimizer, partial(train_with_smoothed_loss, gate))
    assert (trainer.label_smoother, trainer.compute_loss_func) == loss_functions


@parametrize_gate_and_precision
def test_accelerate_matches_across_a_checkpoint(gate, bf16, tmp_path):
    for run_batches in (make_batches()[:6], make_batches()[6:]):
        accelerator = accelerate.Accelerator(
            cpu=True,
            mixed_precision="bf16" if bf16 else "no",
            gradient_accumulation_steps=MICRO_BATCHES,
        )
        model, optimizer = make_llama(gate, checkpointing=True)
        optimizer.attach(model)
        prepared, prepared_optimizer = accelerator.prepare(model, optimizer)
        if any(tmp_path.iterdir()):
            accelerator.load_state(tmp_path)
        for batch in run_batches:
            with accelerator.accumulate(prepared):
                accelerator.backward(prepared(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(prepared.parameters(), MAX_GRAD_NORM)
                prepared_optimizer.step()
                prepared_optimizer.zero_grad()
        accelerator.save_state(tmp_path)
    assert_matches(model, optimizer, partial(run_plain_loop, gate, bf16))


class LightningLlama(lightning.LightningModule):
    def __init__(self, gate, attached):
        super().__init__()
        (self.model, self.kenian), self.attached = make_llama(gate, checkpointing=True), attached

    def configure_optimizers(self):
        if self.attached:
            self.kenian.attach(self.model)
        return self.kenian

    def training_step(self, batch):
        if not self.attached:
            rows = {name: values[:3] for name, values in batch.items()}
            self.optimizers().probe(self.model, None, rows)
        return self.model(**batch).loss

    def on_train_end(self):
        self.diagnostics = self.optimizers().diagnostics()


@parametrize_gate_and_precision
@pytest.mark.parametrize("attached", [False, True])
def test_lightning_matches_across_a_checkpoint(gate, bf16, attached, tmp_path):
    file = tmp_path / "saved.ckpt"
    for epochs in (3, STEPS):
        module = LightningLlama(gate, attached)
        trainer = lightning.Trainer(
            accelerator="cpu",
            precision="bf16-mixed" if bf16 else "32-true",
            max_epochs=epochs,
            accumulate_grad_batches=MICRO_BATCHES,
            gradient_clip_val=MAX_GRAD_NORM,
            barebones=True,
        )
        trainer.fit(module, make_loader(), ckpt_path=file if file.exists() else None)
        trainer.save_checkpoint(file)
    assert_matches(module.model, module.kenian, partial(run_plain_loop, gate, bf16))
    assert module.diagnostics == module.kenian.diagnostics()
    assert module.diagnostics.correction_ratio > 0


def make_loader():
    return torch.utils.data.DataLoader(make_batches()[:MICRO_BATCHES], batch_size=None)
