"""Runs a model faster, with the same function and weights.

a spec's IR (from_network)      --+--> flat graph --> passes --> a plan for each signature of inputs (runner)
Dynamo's graph (from_dynamo)    --+
"""

from .module import fast_path_of, optimized
from .verify import disagreement

__all__ = ["disagreement", "fast_path_of", "optimized"]
