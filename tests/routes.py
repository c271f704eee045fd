"""An Engine for the tests that hand it tensors on the CPU, as they do a server."""

import dataclasses

import torch
from torch.utils._pytree import tree_map_only

import lossd


def moved(tree, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


class EngineOn(lossd.Engine):
    """Its own methods compute on the back end's device. To lossd.torch it is just an Engine."""

    def __init__(self, backend, workspace=None):
        super().__init__(workspace, portable_kernels=backend.get("portable_kernels", False))
        self.device = backend["device"]

    def put_head(self, *arguments, **keywords):
        return super().put_head(*moved(arguments, self.device), **moved(keywords, self.device))

    def compute(self, objective, **arguments):
        # For an alignment, lossd.torch calls this with a head that put_head has not moved.
        weight = getattr(arguments.get("head"), "weight", None)
        device = weight.device if isinstance(weight, torch.Tensor) else self.device
        result = super().compute(objective, **moved(arguments, device))
        return self._beside(arguments["hidden"], result)

    def compute_distribution(self, objective, *arrays, **keywords):
        there, keywords = moved((arrays, keywords), self.device)
        return self._beside(arrays[0], super().compute_distribution(objective, *there, **keywords))

    def _beside(self, given, result):
        device = given.device if isinstance(given, torch.Tensor) else "cpu"
        return dataclasses.replace(result, **moved(vars(result), device))
