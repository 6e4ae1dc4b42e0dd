"""What makes two runs the same, for sweeps and comparisons."""

import hashlib
from collections.abc import Collection

from ..emit.pytorch import pytorch_source
from ..ir import Network, Output, Step
from .record import Settings


def network_digest(network: Network) -> str:
    """Of the generated code, and of what a side output says beyond it, such as its weight in the loss."""
    own = Output.model_fields.keys() - Step.model_fields.keys() - {"step"}
    sides = [side.model_dump_json(include=own) for side in network.side_outputs]
    return hashlib.sha256("\n".join([pytorch_source(network), *sides]).encode()).hexdigest()


def identity(settings: Settings, network: str, without: Collection[str] = ()) -> str:
    """Of every setting but those in `without`, and of the network's digest."""
    return network + settings.model_dump_json(include=Settings.model_fields.keys() - without)
