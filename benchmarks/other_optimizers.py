"""Two optimizers whose rates are in other units than AdamW's, each with its authors' defaults."""

from pytorch_optimizer import Lion, Prodigy

from kenian_workers import register_optimizer


@register_optimizer("prodigy")
def build_prodigy(model, lr=1.0, weight_decay=0.0):
    return Prodigy(model.parameters(), lr=lr, weight_decay=weight_decay)


@register_optimizer("lion")
def build_lion(model, lr=1e-4, weight_decay=0.0):
    return Lion(model.parameters(), lr=lr, weight_decay=weight_decay)
