"""Choosing the task from the `task=` argument, or from the outputs."""

from keras_aradals.tasks.base import Shape, Task
from keras_aradals.tasks.multiclass import MulticlassTask
from keras_aradals.tasks.multilabel import MultilabelTask
from keras_aradals.tasks.segmentation import SegmentationTask
from keras_aradals.utils.validation import validate_choice, validate_integer

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (MulticlassTask, MultilabelTask, SegmentationTask)
}


def get_task_class(name: str | None) -> type[Task]:
    """Validate a `task=` argument and return its class. None gives `MulticlassTask`."""
    if name is None:
        return MulticlassTask
    validate_choice("task", name, tuple(TASKS))
    return TASKS[name]


def infer_task(
    output_shape: Shape,
    task: str | None = None,
    ignore_class: int | None = None,
    has_independent_columns: bool = False,
) -> Task:
    """Return the task of a model whose outputs have `output_shape`.

    Args:
        output_shape: `(samples, ..., num_columns)`.
        task: The user's choice, which must fit `output_shape`.
        ignore_class: A label whose predictions get the weight 0.
        has_independent_columns: Whether the loss, the activation or the labels show that each
            column is a separate sigmoid.
    """
    output_shape = tuple(output_shape)
    if ignore_class is not None:
        ignore_class = validate_integer("ignore_class", ignore_class, minimum=-(2**31))
    if task is None:
        if has_independent_columns and output_shape[-1] > 1:
            task = MultilabelTask.name
        else:
            task = SegmentationTask.name if len(output_shape) > 2 else MulticlassTask.name
    if not get_task_class(task).accepts_rank(len(output_shape)):
        raise ValueError(
            'The outputs must have shape (samples, columns) for the tasks "multiclass" and '
            '"multilabel", and (samples, ..., classes) with a softmax or one sigmoid at each '
            f'position for "segmentation". Received: {task} outputs of shape {output_shape}.'
        )
    return TASKS[task](output_shape[-1], ignore_class)
