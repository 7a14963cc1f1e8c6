"""`keras-aradals monitor`."""

import json

from keras_aradals.cli.commands import DRIFT_EXIT_STATUS, Flags
from keras_aradals.cli.matching import MatchedData
from keras_aradals.cli.monitor_inputs import load_new_inputs, read_log
from keras_aradals.cli.samples import validate_suffix
from keras_aradals.cli.saved_model import SavedModel
from keras_aradals.monitoring.monitor import Monitor
from keras_aradals.utils.files import write_atomically
from keras_aradals.utils.text import print_message
from keras_aradals.utils.validation import validate_fraction

_REPORT_FORMAT_VERSION = 2


def run_command(flags: Flags) -> int:
    _check_flags(flags)
    saved, verbose = SavedModel(flags) if flags.model else None, flags.verbose
    if saved and flags.reference:
        matched = saved.match_data(saved.load_held_out_data("reference"))
        monitor = fit_monitor(saved, matched)
        if flags.monitor:
            monitor.save(flags.monitor)
            print_message(verbose, f"Wrote {flags.monitor}")
    else:
        monitor = Monitor.load(flags.monitor, saved.model if saved else None)
    if saved and flags.data:
        batches = load_new_inputs(saved, monitor, flags).to_batches()
        drift = monitor.check(batches, false_alarms=flags.false_alarms, verbose=verbose)
    elif flags.outputs:
        drift = monitor.check_outputs(read_log(flags.outputs), false_alarms=flags.false_alarms)
    else:
        return 0
    if flags.report:
        report = {"format_version": _REPORT_FORMAT_VERSION} | drift._asdict()
        with write_atomically(flags.report) as temporary_path:
            temporary_path.write_text(json.dumps(report, indent=2))
    print_message(verbose, drift)
    return DRIFT_EXIT_STATUS if drift.drifted else 0


def _check_flags(flags: Flags) -> None:
    validate_fraction("false_alarms", flags.false_alarms)
    if flags.outputs:
        is_complete = flags.monitor and not (flags.data or flags.reference)
    elif flags.data:
        is_complete = flags.model and (flags.monitor or flags.reference)
    else:
        is_complete = flags.model and flags.reference and flags.monitor and not flags.report
    if not is_complete:
        raise ValueError(
            "To test for drift, pass --monitor with --outputs, or with --model and --data. "
            "To fit a monitor, pass --monitor with --model and --reference."
        )
    if not flags.reference and (flags.unknown_label, flags.ignore_class) != (None, None):
        raise ValueError("--unknown_label and --ignore_class need --reference.")
    if flags.reference and flags.monitor:
        check_monitor_path(flags)
    if flags.report:
        validate_suffix(flags, "report", ".json")


def check_monitor_path(flags: Flags) -> None:
    """Refuse to overwrite an `.npz` file that is not a monitor, since it may hold data."""
    if (path := validate_suffix(flags, "monitor", ".npz")).exists():
        Monitor.load(path)


def fit_monitor(saved: SavedModel, matched: MatchedData) -> Monitor:
    monitor = saved.get_samples(matched.data).call(Monitor, groups=None)
    monitor.pixel_range = matched.model_range
    return monitor
