"""Among millions of activations, some lie within rounding of a kink, where either side's gradient is right."""

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def kinked_values(graph):
    """In running order, the names of the inputs of each Relu and MaxPool of a graph with its internals exposed."""
    names = {value: name for name, value in graph.names.items()}
    return tuple(names[node.inputs[0]] for node in graph.nodes if node.op.name in ("Relu", "MaxPool"))


class SameSides(TorchFunctionMode):
    """Makes PyTorch take the side of each kink that `ours` took, once its own values prove equal to rounding."""

    def __init__(self, ours):
        super().__init__()
        self._ours = iter(ours)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function not in (functional.relu, torch.Tensor.relu_, functional.max_pool2d):
            return function(*args, **kwargs or {})
        x, ours = args[0], torch.tensor(next(self._ours))
        assert (x - ours).abs().max() <= 2e-5 * x.abs().max()
        if function is not functional.max_pool2d:
            return x * (ours > 0)
        _, places = function(ours, *args[1:], **kwargs | {"return_indices": True})
        return x.flatten(2).gather(2, places.flatten(2)).view(places.shape)
