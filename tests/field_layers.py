"""EquivarLayers on a kernel, beside their twins on the reference in float64."""

import torch

import affinet as an

FIELD_CASES = [
    ((2, 3, 5, 6), "2 scalar + 3 covector", {}),
    ((1, 19, 3, 4), "9 vector + 1 scalar + 2 covector", {"activation": "relu"}),
    ((2, 1, 4, 3), "1 vector", {"group": "equiaffine", "padding": "zeros"}),
    ((1, 3, 5, 6), "1 scalar + 2 vector", {"stride": 2}),
    ((1, 3, 4, 4), "1 vector + 1 covector", {"reflections": True}),
    ((1, 2, 4, 4), "1 scalar + 2 vector", {"group": "similarity"}),
    ((1, 2, 4, 4), "1 covector", {"activation": "gelu"}),
]


def field_results(backend, shape, out_type, options, input_grad=True, device="cpu"):
    """For each of the two: the output, and then every gradient."""
    layer = an.EquivarLayer(shape[1], out_type, backend=backend, **options)
    twin = an.EquivarLayer(shape[1], out_type, backend="reference", **options).double()
    twin.load_state_dict(layer.state_dict())
    x, results = torch.randn(shape), []
    for module, dtype in (layer.to(device), torch.float32), (twin.to(device), torch.float64):
        given = x.to(device, dtype, copy=True).requires_grad_(input_grad)
        out = module(given)
        seed = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
        leaves = [given] * input_grad + list(module.parameters())
        results.append((out, *torch.autograd.grad(out, leaves, seed)))
    return results
