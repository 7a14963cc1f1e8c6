"""One class for each sample."""

from keras_aradals.tasks.base import Task


class MulticlassTask(Task):
    """A softmax of shape `(samples, classes)`, or one sigmoid for two classes."""

    name = "multiclass"
