"""The one forward pass behind a response, in Keras operations."""

import dataclasses

import keras
from keras import ops

from keras_aradals.calibration.sample_record import find_uncalibrated_logits
from keras_aradals.keras_internals.layers import list_layers
from keras_aradals.models.hooks import capture_layer_outputs
from keras_aradals.models.logits import Logits
from keras_aradals.monitoring.profile import ReferenceProfile
from keras_aradals.monitoring.statistics import SampleSummary, create_batch
from keras_aradals.ood.features import HiddenFeatures
from keras_aradals.utils.types import Nest, Tensor


@dataclasses.dataclass
class ServingNetwork:
    """A classifier with the further outputs that a response needs.

    Attributes:
        inputs: Symbolic tensors, nested as the classifier's call takes them.
        profile: That of the monitor, whose outputs are then added.
        with_uncalibrated: Whether to add the logits before calibration, for a rule fitted on those.
    """

    logits_model: Logits
    inputs: Nest
    profile: ReferenceProfile | None
    with_uncalibrated: bool

    def compute_outputs(self, *leaves: Tensor) -> dict[str, Tensor]:
        """Return `logits`, any `mask` and `uncalibrated_logits`, and the monitor's outputs."""
        x = keras.tree.pack_sequence_as(self.inputs, leaves)
        layers = (
            _list_uncalibrated_layers(self.logits_model.model) if self.with_uncalibrated else []
        )
        with capture_layer_outputs(layers) as calls:
            if self.profile is None:
                logits, mask = self.logits_model.compute_logits_and_mask(x, training=False)
                outputs = {}
            else:
                hidden_features = HiddenFeatures(self.logits_model, self.profile.metadata.sources)
                logits, features, mask = hidden_features.compute_outputs(x, training=False)
                outputs = _compute_monitor_outputs(self.profile, logits, features, mask)
        if mask is not None:
            outputs["mask"] = mask
        if layers:
            outputs["uncalibrated_logits"] = keras.tree.flatten(calls[0].output)[0]
        return outputs | {"logits": logits}


def _list_uncalibrated_layers(model: keras.Model) -> list[keras.Layer]:
    """Return the layers of a calibrated model whose first output is the classifier's logits."""
    logits_layer = find_uncalibrated_logits(model)
    return [
        layer
        for layer in list_layers(model)
        if logits_layer in (layer, getattr(layer, "logits_model", None))
    ]


def _compute_monitor_outputs(
    profile: ReferenceProfile, logits: Tensor, features: Tensor, mask: Tensor
) -> dict[str, Tensor]:
    batch = create_batch(profile.task, logits, None if mask is None else ops.cast(mask, "float32"))
    summary = SampleSummary.from_batch(batch, profile.metadata.temperature)
    distances = profile.gaussian.compute_distances(features)
    ood_scores = profile.compute_ood_scores(summary.mean_confidence, distances)
    outputs = {"unfamiliarity": distances, "ood_score": ood_scores}
    # With this summary, a log need not hold the probabilities of every pixel or token.
    return outputs | summary._asdict() if profile.task.has_positions else outputs
