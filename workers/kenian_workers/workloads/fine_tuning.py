"""Fine-tuning a pretrained model from Hugging Face to classify uploaded texts."""

from functools import partial
from typing import Annotated

from torch import Tensor, nn
from torch.nn import functional as F

from kenian_workers.data.text import Encoding
from kenian_workers.errors import InputError
from kenian_workers.models.hub import CLASSIFIER, Checkpoint
from kenian_workers.plugins.registry import register_workload
from kenian_workers.plugins.settings import Artifact, Bounds, HubModel
from kenian_workers.plugins.workload import Workload
from kenian_workers.workloads.objectives import add_seeded_splits
from kenian_workers.workloads.sizes import check_parameter_count


@register_workload(
    "hub-classifier", rates=[1e-5, 3e-5, 1e-4, 3e-4], steps=300, batch_size=16, evaluations=5
)
def build_hub_classifier(
    model: HubModel,
    data: Artifact,
    text: str,
    target: str,
    text_pair: str | None = None,
    group: str | None = None,
    encoding: Encoding = "utf-8",
    max_tokens: Annotated[int, Bounds(at_least=8, at_most=8192)] = 128,
    trainable_layers: Annotated[int, Bounds(at_least=0)] | None = None,
) -> Workload:
    """A pretrained Hugging Face model, fine-tuned to classify the texts of a table."""
    from kenian_workers.data.labelled_texts import read_labelled_texts, trim_padding

    checkpoint = Checkpoint.inspect(model, CLASSIFIER)
    check_parameter_count(checkpoint.parameters, "Choose a smaller model.")
    checkpoint.check_length("max_tokens", max_tokens)
    notes = [f"The model is {model} at revision {checkpoint.revision}."]
    columns = [text] if text_pair is None else [text, text_pair]
    tokenizer = checkpoint.load_tokenizer()
    pool = read_labelled_texts(data, columns, target, group, encoding, tokenizer, max_tokens, notes)
    assert pool.classes is not None
    checkpoint.fetch_weights()
    workload = Workload(
        build_model=partial(TextClassifier, checkpoint, pool.classes, trainable_layers),
        loss_fn=F.cross_entropy,
        **pool.create_splits()._asdict(),
        classification=True,
        prepare=trim_padding,
        notes=notes,
    )
    return add_seeded_splits(workload, pool.create_splits)


class TextClassifier(nn.Module):
    """Maps token and segment ids, which are negative for padding, to class logits."""

    def __init__(self, checkpoint: Checkpoint, classes: int, trainable_layers: int | None) -> None:
        super().__init__()
        config = checkpoint.config
        token_ids = [getattr(config, name, None) for name in ("pad_token_id", "eos_token_id")]
        self._pad_token_id = next((value for value in token_ids if isinstance(value, int)), 0)
        self._has_segments = getattr(config, "type_vocab_size", 0) > 1
        self.model = checkpoint.load(num_labels=classes, pad_token_id=self._pad_token_id)
        if trainable_layers is not None:
            _freeze_early_layers(self.model, trainable_layers)

    def forward(self, inputs: Tensor) -> Tensor:
        tokens, segments = inputs.unbind(1)
        mask = tokens >= 0
        kwargs = {"token_type_ids": segments.clamp(min=0)} if self._has_segments else {}
        outputs = self.model(
            tokens.where(mask, self._pad_token_id), attention_mask=mask.long(), **kwargs
        )
        logits: Tensor = outputs.logits
        return logits


def _freeze_early_layers(model: nn.Module, trainable_layers: int) -> None:
    """Freeze the embeddings and all but the last `trainable_layers` layers."""
    module_lists = [list(module) for module in model.modules() if isinstance(module, nn.ModuleList)]
    if not module_lists:
        raise InputError("This model has no list of layers, so `trainable_layers` must be null.")
    layers = max(module_lists, key=len)
    frozen_layers = layers[: max(0, len(layers) - trainable_layers)]
    first_layer_parameter = next(layers[0].parameters())
    for parameter in model.parameters():  # the embeddings come before the first layer
        if parameter is first_layer_parameter:
            break
        parameter.requires_grad_(False)
    for layer in frozen_layers:
        layer.requires_grad_(False)
