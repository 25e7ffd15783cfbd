"""Dense curvature matrices from first derivatives alone, and small models for them."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector

from kenian.objective import isolate_model, run_model


def compute_flat_gradient(value, model):
    parameters = [p for p in model.parameters() if p.requires_grad]
    blocks = torch.autograd.grad(value, parameters, retain_graph=True, materialize_grads=True)
    return torch.cat([block.to_dense().reshape(-1) for block in blocks])


def collect_logits_and_labels(model, batches):
    """Return all batches' outputs, each under its documented dropout mask."""
    outputs = []
    for index, (inputs, _) in enumerate(batches):
        with isolate_model(model, torch.Generator().manual_seed(index)):
            outputs.append(run_model(model, inputs))
    return torch.cat(outputs), torch.cat([targets for _, targets in batches])


def compute_cross_entropy(logits, labels):
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def compute_dense_hessian(model, batches, loss_fn=compute_cross_entropy, step=1e-5):
    columns = []
    for parameter in (p for p in model.parameters() if p.requires_grad):
        for entry in parameter.data.view(-1):
            original, gradient_pair = entry.item(), []
            for sign in (1, -1):
                entry.fill_(original + sign * step)
                gradient_pair.append(
                    compute_flat_gradient(
                        loss_fn(*collect_logits_and_labels(model, batches)), model
                    )
                )
            entry.fill_(original)
            columns.append((gradient_pair[0] - gradient_pair[1]) / (2 * step))
    return torch.stack(columns)


def compute_dense_matrix(operator, model, batches):
    """For cross-entropy, where the Gauss-Newton matrix is the Fisher matrix."""
    if operator == "hessian":
        return compute_dense_hessian(model, batches)
    logits, labels = collect_logits_and_labels(model, batches)
    is_counted = labels != -100
    log_probabilities = logits.log_softmax(-1)
    if operator == "empirical_fisher":
        custom = log_probabilities.gather(-1, labels.clamp(min=0)[..., None])[..., 0] * is_counted
        scores = [compute_flat_gradient(sample.sum(), model) for sample in custom]
    else:
        entries = log_probabilities[is_counted].flatten()
        scores = [
            compute_flat_gradient(entry, model) * (entry.detach() / 2).exp() for entry in entries
        ]
    return torch.stack(scores).T @ torch.stack(scores) / is_counted.sum()


def compute_block_traces(matrix, model):
    named = {name: p.numel() for name, p in model.named_parameters() if p.requires_grad}
    blocks = matrix.diagonal().split(list(named.values()))
    return {name: block.sum().item() for name, block in zip(named, blocks, strict=True)}


def take_snapshot(model):
    """Return all state that an estimate must not change."""
    grads = [torch.zeros(1) if p.grad is None else p.grad.flatten() for p in model.parameters()]
    return (
        parameters_to_vector(model.parameters()).tolist(),
        [(id(t), t.dtype) for t in (*model.parameters(), *model.buffers())],
        torch.cat(grads).tolist(),
        [buffer.tolist() for buffer in model.buffers()],
        [module.training for module in model.modules()],
        torch.get_rng_state().tolist(),
    )


class TiedDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(4, 4)
        self.norm = nn.LayerNorm(4)
        self.query = nn.Linear(4, 4, bias=False)
        self.head = nn.Linear(4, 4, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        states = self.embedding(tokens)
        keys = self.norm(states)[:, None]
        mixed = functional.scaled_dot_product_attention(
            self.query(keys), keys, keys, is_causal=True
        )
        return self.head(0.3 * (states + mixed[:, 0]))


MODELS = ("plain", "tied", "batchnorm", "dropout")


def create_small_problem(kind, sizes=(5, 3)):
    """Return a float64 model of about 40 parameters in training mode, and unequal batches."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if kind == "tied":
            batches = [(torch.randint(4, (n, 3)), torch.randint(4, (n, 3))) for n in sizes]
            batches[0][1][0, 1:] = -100
            return TiedDecoder().double(), batches
        middle_layers = {
            "plain": nn.Identity(),
            "batchnorm": nn.BatchNorm1d(5),
            "dropout": nn.Dropout(),
        }
        model = nn.Sequential(
            nn.Linear(3, 5), middle_layers[kind], nn.GELU(), nn.Linear(5, 3)
        ).double()
        return model, [(torch.randn(n, 3).double(), torch.randint(3, (n,))) for n in sizes]
