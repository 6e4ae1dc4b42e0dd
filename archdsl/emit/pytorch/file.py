"""The whole generated file: imports, the helpers in use, and the classes."""

import ast

from ...ir import Network
from ...ops.code import HELPERS
from ...support.garbage import uncollected
from .classes import class_sources

IMPORTS = {"math": "import math\n", "torch": "import torch", "F": "import torch.nn.functional as F"}


@uncollected()
def pytorch_source(network: Network) -> str:
    code = "\n\n\n".join(class_sources(network))
    return f'"""{network.name}, compiled by archdsl."""\n\n{helpers_for(code)}\n\n\n{code}\n'


def helpers_for(code: str) -> str:
    """The imports and helper definitions that `code` needs above it."""
    used = _names_in(code)
    for name in reversed(HELPERS):  # a helper uses only those registered before it
        if name in used:
            used |= _names_in(HELPERS[name])
    imports = [line for name, line in IMPORTS.items() if name in used]
    imports.append("from torch import Tensor, nn" if "Tensor" in used else "from torch import nn")
    return "\n\n\n".join(["\n".join(imports), *(source for name, source in HELPERS.items() if name in used)])


def _names_in(code: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}
