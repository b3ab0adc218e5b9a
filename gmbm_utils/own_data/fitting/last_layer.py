"""A linear head that was fitted on a module's features, written back into that module."""

import numpy as np
import torch
from torch import nn


@torch.no_grad()
def rewrite(layer: nn.Linear, head: nn.Linear, order: np.ndarray, features: np.ndarray) -> None:
    """`order` gives, for each of the layer's classes, its row of `head`."""
    weight, bias = head.weight[order], head.bias[order]
    if layer.out_features == 1:
        weight, bias = weight.diff(dim=0), bias.diff(dim=0)
    if layer.bias is None:
        # No key may be added, so the features' own steadiest direction stands for the constant.
        vectors = torch.from_numpy(features).double()
        gram = vectors.T @ vectors
        ridge = 1e-6 * gram.diagonal().mean() * torch.eye(len(gram))
        weight = weight + torch.outer(bias, torch.linalg.solve(gram + ridge, vectors.sum(0)))
    else:
        layer.bias.copy_(bias)
    layer.weight.copy_(weight)
