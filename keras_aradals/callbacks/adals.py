"""The variant of the callback with one bin."""

from collections.abc import Sequence

from keras_aradals.callbacks.aradals import ARAdaLS


class AdaLS(ARAdaLS):
    """Adaptive label smoothing: `ARAdaLS` with one bin, which needs no attack.

    Args:
        alpha: As in `ARAdaLS`.
        blend: As in `ARAdaLS`.
        distort: As in `ARAdaLS`.
        leave_out: As in `ARAdaLS`.
        output: As in `ARAdaLS`.
        from_logits: As in `ARAdaLS`.
        task: As in `ARAdaLS`.
        ignore_class: As in `ARAdaLS`.
    """

    def __init__(
        self,
        alpha: float | None = None,
        *,
        blend: bool = True,
        distort: bool = False,
        leave_out: Sequence[str] = (),
        output: str | int | None = None,
        from_logits: bool | None = None,
        task: str | None = None,
        ignore_class: int | None = None,
    ) -> None:
        super().__init__(
            1,
            alpha,
            blend=blend,
            distort=distort,
            leave_out=leave_out,
            output=output,
            from_logits=from_logits,
            task=task,
            ignore_class=ignore_class,
        )
