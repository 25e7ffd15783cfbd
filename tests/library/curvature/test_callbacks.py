"""The frameworks' callbacks measure on schedule, and leave training bit for bit the same."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.library.curvature.dense import compute_cross_entropy, compute_dense_hessian

pytestmark = pytest.mark.slow


def build_problem():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Dropout(), nn.Linear(4, 3))
    return network, torch.randn(16, 3), torch.randint(3, (16,))


def assert_monitored(callback, baseline, monitored, inputs, labels):
    torch.testing.assert_close(monitored.state_dict(), baseline.state_dict(), rtol=0, atol=0)
    records = callback.monitor.records
    assert [record.step for record in records] == [2, 4]
    assert records[-1].stability_threshold == pytest.approx(38 / 0.01)
    hessian = compute_dense_hessian(monitored.double().eval(), [(inputs.double(), labels)])
    expected = torch.linalg.eigvalsh(hessian)[-1].item()
    assert records[-1].sharpness == pytest.approx(expected, rel=1e-5)


def test_the_trainer_callback_measures_in_float32_under_mixed_precision(tmp_path):
    transformers = pytest.importorskip("transformers")
    from kenian.integrations.transformers import CurvatureCallback

    class Classifier(nn.Module):
        def __init__(self, network):
            super().__init__()
            self.network = network

        def forward(self, inputs, labels):
            return {"loss": compute_cross_entropy(self.network(inputs), labels)}

    def train_network(callbacks):
        network = build_problem()[0]
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            max_steps=4,
            learning_rate=0.01,
            lr_scheduler_type="constant",
            bf16=True,
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        samples = [{"inputs": x, "labels": y} for x, y in zip(inputs, labels, strict=True)]
        trainer = transformers.Trainer(
            Classifier(network), arguments, train_dataset=samples, callbacks=callbacks
        )
        trainer.train()
        return network, trainer.state.log_history

    _, inputs, labels = build_problem()
    callback = CurvatureCallback(
        None, [{"inputs": inputs, "labels": labels}], interval=2, rtol=1e-4
    )
    (baseline, _), (monitored, history) = train_network([]), train_network([callback])
    assert [entry["step"] for entry in history if "curvature/sharpness" in entry] == [2, 4]
    assert_monitored(callback, baseline, monitored, inputs, labels)


@pytest.mark.filterwarnings("ignore")
def test_the_lightning_callback_counts_optimizer_steps(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    from kenian.integrations.lightning import CurvatureCallback

    class Classifier(lightning.LightningModule):
        def __init__(self, network):
            super().__init__()
            self.network = network

        def forward(self, inputs):
            return self.network(inputs)

        def training_step(self, batch):
            return compute_cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    def train_network(callbacks):
        network = build_problem()[0]
        lightning.Trainer(
            accelerator="cpu",
            max_steps=4,
            accumulate_grad_batches=2,
            callbacks=callbacks,
            logger=lightning.loggers.CSVLogger(tmp_path, version=len(callbacks)),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Classifier(network), DataLoader(TensorDataset(inputs, labels), 4, shuffle=True))
        return network

    _, inputs, labels = build_problem()
    loader = DataLoader(TensorDataset(inputs, labels), 8, shuffle=True)
    callback = CurvatureCallback(compute_cross_entropy, loader, interval=2, rtol=1e-4)
    assert_monitored(callback, train_network([]), train_network([callback]), inputs, labels)
    assert "curvature/sharpness" in next(tmp_path.rglob("metrics.csv")).read_text()
