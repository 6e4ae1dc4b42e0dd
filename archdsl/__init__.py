"""Write a neural network as a short spec; check, analyse, draw, compile and train it."""

from typing import TYPE_CHECKING, Any

from .diagnostics import ArchError

if TYPE_CHECKING:
    from .api.experiments import compare, plot, rank, sweep
    from .api.networks import analyze, explain, features, from_module, load, optimize
    from .api.training import batches, predictor, resume, train

__all__ = [
    "ArchError",
    "analyze",
    "batches",
    "compare",
    "explain",
    "features",
    "from_module",
    "load",
    "optimize",
    "plot",
    "predictor",
    "rank",
    "resume",
    "sweep",
    "train",
]

if not TYPE_CHECKING:  # or a checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        # Loaded on first use, so that `archdsl --help` doesn't pay for the compiler.
        if name in __all__:
            from . import api

            return getattr(api, name)
        raise AttributeError(f"module 'archdsl' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
