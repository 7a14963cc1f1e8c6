"""Calibration by adversarial robustness."""

import collections
import heapq
from collections.abc import Iterable

import numpy as np

from keras_aradals.attacks.queue import AttackQueue
from keras_aradals.attacks.search import PoolResult
from keras_aradals.data.batches import count_rows
from keras_aradals.evaluation.sections import Section, summarize_reliability
from keras_aradals.evaluation.thumbnails import encode_input_image, find_images
from keras_aradals.math.binning import robustness_bins
from keras_aradals.math.reliability import Reliability
from keras_aradals.utils.types import Array, Nest

NO_ATTACK_SECTION: Section = {
    "attack_success": None,
    "median_distance": None,
    "robustness_levels": (),
    "robustness_halves": (),
    "least_robust": (),
}
_NUM_LEAST_ROBUST = 12
_MAX_LEVELS, _MIN_SAMPLES_PER_LEVEL = 10, 10


class RobustnessEvaluator:
    """Keeps each sample's adversarial distance, and the images of the least robust samples."""

    def __init__(self, queue: AttackQueue) -> None:
        self._queue = queue
        self._distances: list[float] = []
        # The images of the samples whose attack has not finished.
        self._pending_images: collections.deque[Array | None] = collections.deque()
        self._least_robust: list[tuple[float, int, Array | None]] = []

    def add(self, x: Nest) -> None:
        images = find_images(x)
        self._pending_images.extend(
            [None] * count_rows(x) if images is None else map(np.copy, images)
        )
        self._record_results(self._queue.add(x))

    def _record_results(self, results: Iterable[PoolResult]) -> None:
        for result in results:
            distances = result.distance.tolist()
            candidates = [
                (distance, index, self._pending_images.popleft())
                for index, distance in enumerate(distances, len(self._distances))
            ]
            self._least_robust = heapq.nsmallest(_NUM_LEAST_ROBUST, self._least_robust + candidates)
            self._distances += distances

    def summarize(self, records: Array, names: list[str]) -> Section:
        """Finish the attack, and return the sections that `NO_ATTACK_SECTION` leaves empty.

        `records` are those of `DecisionEvaluator`.
        """
        self._record_results(self._queue.flush())
        distances = np.array(self._distances)[records["index"]]
        num_levels = int(np.clip(len(distances) // _MIN_SAMPLES_PER_LEVEL, 1, _MAX_LEVELS))
        return {
            "attack_success": np.isfinite(distances).mean(),
            "median_distance": np.median(distances),
            "robustness_levels": _summarize_levels(records, distances, num_levels),
            "robustness_halves": _summarize_levels(records, distances, 2) if num_levels > 1 else [],
            "least_robust": [
                {
                    "index": index,
                    "distance": distance,
                    # The last entry is that of `UNKNOWN_CLASS`.
                    "label": [*names, "out of scope"][record["label"]],
                    "predicted": names[record["predicted"]],
                    "confidence": record["confidence"],
                    "png": None if image is None else encode_input_image(image),
                }
                for distance, index, image in self._least_robust
                for record in records[records["index"] == index]
                if distance < np.inf
            ],
        }


def _summarize_levels(records: Array, distances: Array, num_levels: int) -> list[Section]:
    bins, levels = robustness_bins(distances, num_levels), []
    for level in range(num_levels):
        rows = records[bins == level]
        reliability = Reliability.from_predictions(rows["confidence"], rows["correct"])
        section, _ = summarize_reliability(reliability)
        section |= {"samples": len(rows), "median_distance": np.median(distances[bins == level])}
        if "variance" in (records.dtype.names or ()):
            section["variance"] = rows["variance"].mean()
        levels.append(section)
    return levels
