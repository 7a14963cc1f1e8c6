"""The result of a monitor's check."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_aradals.monitoring.accuracy import estimate_accuracy
from keras_aradals.monitoring.drift import compute_class_p_values, compute_p_values
from keras_aradals.monitoring.profile import ReferenceProfile
from keras_aradals.monitoring.statistics import SampleStatistics
from keras_aradals.utils.text import escape_control_characters, format_names
from keras_aradals.utils.types import Array

# With fewer samples, even a gross drift could go undetected.
_MIN_NEW_SAMPLES = 20
_MAX_PRINTED_CLASSES = 3


class Drift(NamedTuple):
    """The result of `Monitor.check` or `Monitor.check_outputs`.

    Attributes:
        drifted: Whether the inputs differ from the reference at the level `false_alarms`.
        p_value: An upper bound on the probability of such a difference without a drift.
        accuracy: An estimate of the model's accuracy on the new inputs.
        reference_accuracy: Its measured accuracy on the reference.
        changed: Which of "unfamiliarity", "confidence" and "class mix" show the drift.
        samples: The number of new inputs that were checked.
        changed_classes: After a drift, the classes whose rate of predictions changed, with the
            rates on the reference and on the new inputs. The largest ratio comes first.
        invalid_rows: The indices of the inputs that were skipped, as for a NaN value.
    """

    drifted: bool
    p_value: float
    accuracy: float
    reference_accuracy: float
    changed: tuple[str, ...]
    samples: int
    changed_classes: dict[str, tuple[float, float]]
    invalid_rows: tuple[int, ...]

    def __str__(self) -> str:
        verdict = f"Drift in {', '.join(self.changed)}" if self.drifted else "No drift shows"
        p_value = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.2g}"
        sentences = [f"{verdict} ({self.samples:,} inputs, {p_value})."]
        for name, (before, after) in list(self.changed_classes.items())[:_MAX_PRINTED_CLASSES]:
            sentences.append(
                f'Predictions of class "{escape_control_characters(name)}" '
                f"{'rose' if after > before else 'fell'} from {before:.1%} to {after:.1%}."
            )
        if (count := len(self.changed_classes) - _MAX_PRINTED_CLASSES) > 0:
            sentences.append(f"Other classes that changed: {count:,}.")
        sentences.append(
            f"The estimated accuracy is {self.accuracy:.0%}, against "
            f"{self.reference_accuracy:.0%} on the reference."
        )
        return " ".join(sentences) + _format_invalid_rows(self.invalid_rows)


def create_report(
    profile: ReferenceProfile, new: SampleStatistics, is_valid: Array, false_alarms: float
) -> Drift:
    """Test `new`, the statistics of the rows that `is_valid` marks, against the reference."""
    invalid_rows = tuple(np.flatnonzero(~is_valid).tolist())
    if new.num_samples < _MIN_NEW_SAMPLES:
        raise ValueError(
            f"A check needs at least {_MIN_NEW_SAMPLES} valid inputs. Received: "
            f"{new.num_samples}.{_format_invalid_rows(invalid_rows)} Pass more, with finite "
            "values and probabilities as the server returned them."
        )
    # An input-dependent temperature is lower on the samples that fitted it, which may be the
    # reference.
    use_confidence = not profile.metadata.has_input_temperature
    p_values = compute_p_values(profile.statistics, new, use_confidence)
    changed = tuple(name for name, p_value in p_values.items() if p_value <= false_alarms)
    return Drift(
        drifted=bool(changed),
        p_value=min(p_values.values()),
        accuracy=estimate_accuracy(profile, new),
        reference_accuracy=profile.metadata.accuracy,
        changed=changed,
        samples=new.num_samples,
        changed_classes=_find_changed_classes(profile, new, false_alarms) if changed else {},
        invalid_rows=invalid_rows,
    )


def _find_changed_classes(
    profile: ReferenceProfile, new: SampleStatistics, significance_level: float
) -> dict[str, tuple[float, float]]:
    reference, names = profile.statistics, profile.metadata.class_names
    before, after = (sample.class_counts / sample.num_samples for sample in (reference, new))
    indices = np.arange(len(names))
    if len(names) == 2 and not profile.task.has_independent_labels:
        # The two rates sum to 1, so one test on the rarer class covers both.
        indices = indices[[before.argmin()]]
    p_values = compute_class_p_values(reference, new)[indices] * len(indices)
    indices = indices[p_values <= significance_level]
    ratios = np.minimum(before, after)[indices] / np.maximum(before, after)[indices]
    return {names[i]: (float(before[i]), float(after[i])) for i in indices[np.argsort(ratios)]}


def _format_invalid_rows(rows: Sequence[int]) -> str:
    indices = format_names([str(row) for row in rows], 10)
    return f" Invalid rows ({len(rows):,}), counting from 0: {indices}." if rows else ""
