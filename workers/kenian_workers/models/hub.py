"""Pretrained models from Hugging Face: safetensors weights only, and no remote code."""

import json
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from kenian_workers.data.storage import fetch_hub_file
from kenian_workers.errors import InputError

_MODEL_NAME = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_SHARD_NAME = re.compile(r"\w[\w.-]*\.safetensors", re.ASCII)

CAUSAL, CLASSIFIER = "AutoModelForCausalLM", "AutoModelForSequenceClassification"
_KIND_DESCRIPTIONS = {CAUSAL: "causal language model", CLASSIFIER: "model for classifying text"}


class CausalLM(nn.Module):
    """Maps (batch, tokens) to next-token logits (batch, tokens, vocabulary)."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.model(input_ids=tokens, use_cache=False).logits
        return logits


@dataclass(frozen=True)
class Checkpoint:
    """One revision of a model. Only the files that this class requests are downloaded.

    Transformers receives their directory, so that it cannot resolve `name` as a local path.
    """

    name: str
    kind: str
    directory: Path
    config: Any
    parameters: int
    attention: str

    @classmethod
    def inspect(cls, name: str, kind: str = CAUSAL) -> "Checkpoint":
        """Read the configuration and count the parameters, without the weights."""
        if not _MODEL_NAME.fullmatch(name) or ".." in name:
            raise InputError(f"{name!r} is not a Hugging Face name, such as distilbert/distilgpt2.")
        if find_spec("transformers") is None:
            raise InputError("The workers need Transformers: pip install 'kenian[hub]'.")
        import transformers

        directory = _fetch_file(name, "config.json", None).parent
        try:
            config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
            if getattr(config, "quantization_config", None):
                raise ValueError("its weights are quantized")
            # A configuration can name an attention kernel to download; "eager" overrides it.
            with torch.device("meta"):
                model = getattr(transformers, kind).from_config(
                    config, trust_remote_code=False, attn_implementation="eager"
                )
            if kind == CAUSAL and not all(
                getattr(module, "is_causal", True) for module in model.modules()
            ):
                raise ValueError("its attention is not causal")
        except (ValueError, OSError) as error:
            cause = str(error).partition("\n")[0].replace(str(directory), name)
            raise InputError(
                f"{name} is not a {_KIND_DESCRIPTIONS[kind]} that Transformers runs without remote "
                f"code: {cause}"
            ) from error
        count = sum(parameter.numel() for parameter in model.parameters())
        return cls(
            name, kind, directory, config, count, "sdpa" if model._supports_sdpa else "eager"
        )

    @property
    def revision(self) -> str:
        return self.directory.name

    def check_length(self, setting: str, token_count: int) -> None:
        max_length = getattr(self.config, "max_position_embeddings", token_count)
        if token_count > max_length:
            raise InputError(
                f"`{setting}` is {token_count}, and {self.name} takes at most {max_length} tokens."
            )

    def load_tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(
            str(_fetch_file(self.name, "tokenizer.json", self.revision))
        )
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def fetch_weights(self) -> None:
        try:
            _fetch_file(self.name, "model.safetensors", self.revision)
        except InputError as single_error:
            try:
                index = _fetch_file(self.name, "model.safetensors.index.json", self.revision)
            except InputError:
                raise InputError(
                    f"{single_error} Only safetensors weights are read."
                ) from single_error
            for shard in set(json.loads(index.read_bytes())["weight_map"].values()):
                if not _SHARD_NAME.fullmatch(shard):
                    raise InputError(f"{self.name} lists {shard!r} as weights.") from None
                _fetch_file(self.name, shard, self.revision)

    def load(self, **config: object) -> nn.Module:
        """Load the model. A classifier head is initialized randomly unless its shape matches."""
        import transformers

        transformers.logging.set_verbosity_error()  # every trial would warn about its new head
        transformers.logging.disable_progress_bar()
        model, loading_info = getattr(transformers, self.kind).from_pretrained(
            self.directory,
            trust_remote_code=False,
            use_safetensors=True,
            local_files_only=True,
            dtype=torch.float32,
            attn_implementation=self.attention,
            output_loading_info=True,
            ignore_mismatched_sizes=self.kind == CLASSIFIER,
            **config,
        )
        missing = sorted(loading_info["missing_keys"])
        if self.kind == CLASSIFIER:
            prefix = f"{model.base_model_prefix}."
            missing = [key for key in missing if key.startswith(prefix) and ".pooler." not in key]
        if missing:
            raise InputError(f"{self.name} has no weights for {', '.join(missing[:5])}.")
        return (CausalLM(model) if self.kind == CAUSAL else cast(nn.Module, model)).train()


def _fetch_file(name: str, file: str, revision: str | None) -> Path:
    try:
        return fetch_hub_file(name, file, "model", revision)
    except OSError as error:
        raise InputError(
            f"{file} of {name} could not be fetched from Hugging Face ({error})."
        ) from error
