"""One class for each pixel, voxel or token."""

from typing import override

from keras_aradals.tasks.base import Shape, Task


class SegmentationTask(Task):
    """A softmax or one sigmoid at each position, of shape `(samples, ..., classes)`."""

    name = "segmentation"
    has_positions = True

    @classmethod
    @override
    def accepts_rank(cls, output_rank: int) -> bool:
        return output_rank > 2

    @override
    def _advise_on_label_shape(self, label_shape: Shape) -> str:
        if len(label_shape) == 1:
            return "For one prediction for each sample, flatten or pool the model's output."
        return (
            "Resize the masks to the size of the outputs with nearest-neighbour interpolation, "
            "or end the model with a resizing layer. The classes must be on the last axis."
        )
