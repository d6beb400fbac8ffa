"""Creating the user's own network, and checking that it fits the graph before training starts."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from submitter.stage import InputError

from ..graph_settings import TrainingSettings
from ..model_base import load_class
from ..task_helpers import log
from .network import Network

PLACE = "train.network"


def create_own_network(settings: TrainingSettings, widths: Sequence[int]) -> nn.Module:
    """Create the class that `network` names. It gets the arguments that it asks for, by PyTorch Geometric's names."""
    kind = load_class(settings.network, PLACE)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise InputError(f"{settings.network} is not a network", "Name a subclass of torch.nn.Module.", place=PLACE)
    offered = {
        "in_channels": widths[0],
        "hidden_channels": settings.hidden,
        "out_channels": widths[-1],
        "num_layers": len(widths) - 1,
        "dropout": settings.dropout,
    }
    signature = inspect.signature(kind)
    arguments = {name: value for name, value in offered.items() if name in signature.parameters}
    arguments |= {"heads": settings.heads} if settings.heads else {}
    try:
        bound = signature.bind(**(arguments | settings.network_args))
    except TypeError as error:
        remedy = f"Call its arguments {', '.join(offered)}, and give the values of any others in `network_args`."
        raise InputError(f"cannot create {settings.network}: {error}", remedy, place=PLACE) from None
    return kind(*bound.args, **bound.kwargs)


def switch_off_caches(model: nn.Module) -> None:
    """Stop PyTorch Geometric's layers from keeping the first graph that they see, since each batch is another."""
    for name, layer in model.named_modules():
        if hasattr(layer, "propagate") and vars(layer).get("cached") is True:
            vars(layer)["cached"] = False
            log(f"{name}: switched `cached` off, since each batch has other edges")


def check_plain_network(model: nn.Module, widths: Sequence[int], device: torch.device) -> None:
    """Run a network of the form `forward(x, edge_index)` on two nodes. That also sizes any lazy layers."""
    if isinstance(model, Network):
        return
    if type(model).forward is nn.Module.forward:
        remedy = "Define forward(self, x, edge_index). For `link`, it returns each node's vector, as `encode` would."
        raise InputError(f"{type(model).__name__} has no forward", remedy, place=PLACE)
    name, inputs = type(model).__name__, (torch.ones(2, widths[0]), torch.tensor([[0, 1], [1, 0]]))
    try:
        inspect.signature(model.forward).bind(*inputs)
    except TypeError as error:
        remedy = f"Define forward(self, x, edge_index), or subclass {Network.__module__}.Network."
        raise InputError(f"cannot call {name}: {error}", remedy, place=PLACE) from None
    with torch.no_grad():
        outputs = model.eval()(*(tensor.to(device) for tensor in inputs))
    # A single output may come without its axis.
    shape = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
    if shape != (2, widths[-1]) and (shape, widths[-1]) != ((2,), 1):
        remedy = "Return a tensor with a row of `out_channels` values for each node."
        raise InputError(f"for 2 nodes, {name} returns {shape} instead of {(2, widths[-1])}", remedy, place=PLACE)
