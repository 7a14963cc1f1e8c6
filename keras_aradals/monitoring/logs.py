"""Reading the logged responses of an export with a monitor."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from keras_aradals.data.batches import take_rows, to_numpy
from keras_aradals.monitoring.profile import ReferenceProfile
from keras_aradals.monitoring.statistics import SampleStatistics, SampleSummary
from keras_aradals.tasks.batch import PredictionBatch
from keras_aradals.utils.types import Array


def read_log(outputs: Any, profile: ReferenceProfile) -> tuple[SampleStatistics, Array]:
    """Return the statistics of the valid rows, and for each row whether it is valid."""
    task = profile.task
    widths = {"probabilities": task.num_columns}
    if task.has_positions:
        widths = dict(zip(SampleSummary._fields, (1, 1, task.num_columns), strict=True))
    widths["unfamiliarity"] = len(profile.gaussian.center)
    columns = _read_columns(outputs, widths, profile.id)
    is_valid = np.isfinite(np.hstack(columns)).all(axis=1)
    if task.has_positions:
        summary = SampleSummary(columns[0][:, 0], columns[1][:, 0], columns[2])
    else:
        probabilities = np.nan_to_num(columns[0]).clip(-1, 2)
        batch = PredictionBatch.from_outputs(task, probabilities, from_logits=False)
        is_valid &= batch.find_valid_rows().reshape(len(is_valid), -1).all(axis=1)
        summary = SampleSummary.from_batch(batch, profile.metadata.temperature)
    return SampleStatistics.from_summary(
        task, *take_rows((summary, columns[-1]), is_valid)
    ), is_valid


def _read_columns(outputs: Any, widths: dict[str, int], monitor_id: int) -> list[Array]:
    """Return an array of shape `(rows, width)` for each output name in `widths`."""
    records, monitor_ids = [], set()
    for response in _iterate_responses(outputs):
        if any(name not in response for name in widths):
            raise ValueError(
                f"The outputs must hold {list(widths)}. Received: {list(response)!r:.200}. "
                "Export the model with its monitor, and log these outputs."
            )
        record = [_to_rows(response[name], width) for name, width in widths.items()]
        if len(set(map(len, record))) > 1:
            raise ValueError(
                f"Each of {list(widths)} must have one row for each input. Received: "
                f"{list(map(len, record))} rows."
            )
        if "valid" in response:
            record[0] = np.where(_to_rows(response["valid"], 1) == 1, record[0], np.nan)
        if "monitor_id" in response:
            monitor_ids.update(_to_rows(response["monitor_id"], 1).ravel().tolist())
        records.append(record)
    if not any(len(record[0]) for record in records):
        raise ValueError("The outputs must hold at least one response. Received: none.")
    if other_ids := {value for value in monitor_ids if value >= 0} - {monitor_id}:
        raise ValueError(
            "The outputs must come from an export with this monitor. Received: those of another "
            f"model or monitor, with monitor_id={min(other_ids):.0f}. Keep only the rows whose "
            f"`monitor_id` is {monitor_id}, or load the monitor of the served version."
        )
    return [np.concatenate(parts) for parts in zip(*records, strict=True)]


def _iterate_responses(outputs: Any) -> Iterator[Any]:
    """Yield each mapping of output names, out of lists and TF Serving's two response formats."""
    if isinstance(outputs, Mapping) or hasattr(outputs, "columns"):
        inner = next((outputs[key] for key in ("predictions", "outputs") if key in outputs), None)
        is_response = inner is None or "unfamiliarity" in outputs
        yield from [outputs] if is_response else _iterate_responses(inner)
    elif isinstance(outputs, Iterable) and not isinstance(outputs, str | bytes | np.ndarray):
        for item in outputs:
            yield from _iterate_responses(item)
    else:
        raise TypeError(
            "The outputs must be a dict by output name, a server's decoded JSON response, or a "
            f"list of those. Received: {outputs!r:.100}."
        )


def _to_rows(values: Any, width: int) -> Array:
    """Convert one row or many to float32 of shape `(rows, width)`. A null becomes NaN."""
    # A data frame's column holds a list in each cell.
    values = values.tolist() if hasattr(values, "iloc") else values
    if isinstance(values, list) and any(isinstance(row, list | np.ndarray) for row in values):
        values = [row if isinstance(row, list | np.ndarray) else [row] * width for row in values]
    try:
        rows = np.asarray(values if isinstance(values, list) else to_numpy(values), np.float32)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Each output must be rows of {width} numbers. Received: {values!r:.100}. "
            "Log the outputs as the server returned them."
        ) from error
    if rows.ndim == 0:
        return np.full((1, width), rows)
    if rows.ndim > 2 or (rows.shape[-1] != width and (width > 1 or rows.ndim == 2)):
        raise ValueError(
            f"The outputs must come from an export with this monitor, whose rows have {width} "
            f"numbers. Received: those of another model or monitor, of shape {rows.shape}."
        )
    return rows.reshape(-1, width)
