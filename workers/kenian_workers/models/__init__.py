"""The built-in workloads' models: plain modules with smooth activations, sized by arguments."""

from kenian_workers.models.cnn import CNN
from kenian_workers.models.llama import Llama
from kenian_workers.models.mlp import MLP
from kenian_workers.models.transformer import GPT, ViT

__all__ = ["CNN", "GPT", "MLP", "Llama", "ViT"]
