"""The Python interface. Each function imports what it needs when it is called, so `analyze` never waits for torch."""

from .experiments import compare, plot, rank, sweep
from .networks import analyze, explain, features, from_module, load, optimize
from .training import batches, predictor, resume, train
