"""One file for each task: what it needs of the network and the data, its loss, its metrics and its predictions."""

from .base import Scores, Task
from .classification import Classification
from .custom import Custom
from .multilabel import Multilabel
from .regression import Regression
from .segmentation import Segmentation

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, Segmentation, Multilabel, Regression, Custom)
}

__all__ = ["TASKS", "Scores", "Task"]
