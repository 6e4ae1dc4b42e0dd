"""What `import` and `--pretrained` share of torchvision's models."""

from typing import Any

from ..diagnostics import error, suggest


def torchvision_weights(name: str, code: str) -> Any:
    """The description of a classifier's default weights. Nothing is downloaded."""
    from torchvision import models

    if name not in (known := models.list_models(models)):
        raise error(code, f"torchvision has no classifier {name!r}", hint=suggest(name, known))
    return models.get_model_weights(name).DEFAULT
