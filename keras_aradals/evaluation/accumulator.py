"""Measuring one model, block by block."""

from collections import defaultdict

import numpy as np

from keras_aradals.data.class_names import get_class_names
from keras_aradals.data.groups import check_group_length
from keras_aradals.evaluation import segmentation
from keras_aradals.evaluation.robustness import NO_ATTACK_SECTION, RobustnessEvaluator
from keras_aradals.evaluation.sections import (
    Section,
    list_labels,
    summarize_classes,
    summarize_subset,
    summarize_tests,
)
from keras_aradals.evaluation.selective import DecisionEvaluator
from keras_aradals.evaluation.significance import SIGNIFICANCE_LEVEL, SUBSET_LEVEL
from keras_aradals.evaluation.statistics import CalibrationStatistics
from keras_aradals.metrics.summary import MetricAccumulator
from keras_aradals.predictions.base import Predictions, ReadOptions
from keras_aradals.tasks.batch import UNKNOWN_CLASS
from keras_aradals.utils.types import Array

BOUNDARY, INTERIOR = "near a predicted boundary", "away from boundaries"


class AuditAccumulator:
    """Collects one model's statistics: overall, for each group, and for each region of a mask.

    Args:
        groups: A boolean mask over all samples for each group name.
    """

    def __init__(self, groups: dict[str, Array], options: ReadOptions) -> None:
        self._group_masks, self._has_unknown_label = groups, options.unknown_label is not None
        self._metrics, self._decisions = MetricAccumulator(), DecisionEvaluator()
        self._overall, self._in_scope = CalibrationStatistics(), CalibrationStatistics()
        self._groups = {name: CalibrationStatistics() for name in groups}
        self._regions: dict[str, CalibrationStatistics] = defaultdict(CalibrationStatistics)
        self._worst_samples: list[Section] = []
        self._num_samples = 0
        self._metadata: Section = {}

    def add(self, runs: list[Predictions]) -> None:
        """Add one block of each run. The first run is audited, and all give the variance."""
        batch = runs[0]
        if batch.weights is not None and not ((batch.weights == 0) | (batch.weights == 1)).all():
            raise ValueError(
                "The audit accepts only the sample weights 0 and 1, as a mask. Received: the "
                f"weight {batch.weights[~np.isin(batch.weights, (0, 1))][0]:g}. Map the data set "
                "to `(x, y)` batches."
            )
        self._names = get_class_names(batch.class_names, batch.task.num_names)
        self._metadata |= {
            "task": batch.task.name,
            "ignore_class": batch.task.ignore_class,
            "runs": len(runs),
            "classes": len(self._names),
        }
        if batch.task.has_positions:
            runs = self._add_positions(runs)
            batch = runs[0]
        variances = self._metrics.add(runs)
        self._overall.add(batch)
        if self._has_unknown_label:
            self._in_scope.add(batch, batch.labels != UNKNOWN_CLASS)
        for name, mask in self._group_masks.items():
            is_member = mask[self._num_samples : self._num_samples + batch.num_samples]
            # `summarize` refuses a mask that is too short, once the number of samples is known.
            if len(is_member) == batch.num_samples:
                self._groups[name].add(batch, is_member.repeat(batch.predictions_per_sample))
        if batch.task.is_single_label:
            self._decisions.add(batch, self._num_samples, variances)
        self._num_samples += batch.num_samples

    def _add_positions(self, runs: list[Predictions]) -> list[Predictions]:
        """Measure the regions and the worst samples. Return the positions that were measured."""
        batch = runs[0]
        is_near_boundary = segmentation.find_boundaries(batch)
        self._metadata["spatial_rank"] = len(batch.prediction_shape)
        if (positions := segmentation.choose_positions(batch)) is not None:
            self._metadata["sampled_positions"] = len(positions)
            runs = [run.take_samples(slice(None), positions) for run in runs]
            is_near_boundary = is_near_boundary[:, positions]
        self._regions[BOUNDARY].add(runs[0], is_near_boundary.ravel())
        self._regions[INTERIOR].add(runs[0], ~is_near_boundary.ravel())
        self._worst_samples = segmentation.update_worst_samples(
            self._worst_samples, batch, runs[0], self._num_samples
        )
        return runs

    def summarize(self, robustness: RobustnessEvaluator | None = None) -> Section:
        """Run the tests, and return the model's section of the report."""
        for mask in self._group_masks.values():
            check_group_length(len(mask), self._num_samples)
        metrics, names = self._metrics.compute_metrics(), self._names
        num_subsets = len(self._groups) + len(self._regions)
        level = SIGNIFICANCE_LEVEL - (SUBSET_LEVEL if num_subsets else 0)
        section = self._metadata | metrics | summarize_tests(self._overall, names, level)
        section |= summarize_classes(self._overall, names, section["faults"]) | NO_ATTACK_SECTION
        section["risk_coverage"] = self._metrics.compute_risk_coverage()
        section["worst_samples"] = self._worst_samples

        subset_level = SUBSET_LEVEL / max(1, num_subsets)
        for key, subsets in (("groups", self._groups), ("regions", self._regions)):
            section[key] = [
                {"name": name} | summarize_subset(statistics, names, subset_level)
                for name, statistics in subsets.items()
                if statistics.num_samples
            ]
        if 0 < self._in_scope.num_samples < self._overall.num_samples:
            section["in_scope"] = summarize_tests(self._in_scope, names, level)
        if self._overall.is_multilabel:
            section["labels"] = list_labels(self._overall, names, section["failed_classes"])
        if self._decisions.parts:
            records = self._decisions.get_records()
            section |= self._decisions.summarize(records, names)
            section |= {} if robustness is None else robustness.summarize(records, names)
        return section
