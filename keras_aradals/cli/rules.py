"""Fitting, saving and loading the threshold and the prediction sets that flags describe."""

from typing import Any

import keras

from keras_aradals.cli.commands import Flags
from keras_aradals.cli.samples import Samples, parse_numbers, validate_suffix
from keras_aradals.data.class_names import drop_default_names
from keras_aradals.decisions import PredictionSets, Threshold, choose_threshold, prediction_sets
from keras_aradals.utils.text import print_message
from keras_aradals.utils.validation import validate_fraction

_RATE_FLAGS = ("max_error", "min_precision", "min_recall")
_RULE_CLASSES: dict[str, Any] = {"threshold": Threshold, "sets": PredictionSets}


class RuleFlags:
    """Validates the flags before any data is read.

    Attributes:
        targets: The arguments of each rule to fit, under "threshold" and "sets".
    """

    def __init__(self, flags: Flags) -> None:
        self._verbose, self.targets = flags.verbose, dict[str, dict[str, Any]]()
        rates = {
            name: validate_fraction(name, rate)
            for name in _RATE_FLAGS
            if (rate := getattr(flags, name)) is not None
        }
        if rates or flags.costs:
            self.targets["threshold"] = rates | {
                "costs": parse_numbers(flags, "costs"),
                "class_prior": parse_numbers(flags, "class_prior"),
                "per_class": flags.per_class and "max_error" in rates,
            }
        if flags.coverage is not None:
            coverage = validate_fraction("coverage", flags.coverage)
            self.targets["sets"] = {"coverage": coverage, "per_class": flags.per_class}
            self.targets["sets"]["unknown_label"] = None
        if flags.per_class and "max_error" not in rates and flags.coverage is None:
            raise ValueError("--per_class needs --max_error or --coverage.")
        if flags.class_prior and "threshold" not in self.targets:
            raise ValueError("--class_prior needs a threshold to fit.")
        # Sets with a guarantee for each class hold under any class distribution.
        if flags.class_prior and "sets" in self.targets and not flags.per_class:
            raise ValueError("--class_prior needs --per_class for the sets.")
        if flags.groups and not self.targets:
            raise ValueError("--groups needs a threshold or sets to fit.")
        names = [name for name in _RULE_CLASSES if getattr(flags, name)]
        self.paths = {name: validate_suffix(flags, name, ".json") for name in names}

    def load_rules(self, model: keras.Model | None) -> dict[str, Any]:
        """Load the rules that have a file and no target."""
        names = [name for name in self.paths if name not in self.targets]
        return self._print_rules({n: _RULE_CLASSES[n].load(self.paths[n], model) for n in names})

    def fit_rules(self, samples: Samples) -> dict[str, Any]:
        functions: dict[str, Any] = {"threshold": choose_threshold, "sets": prediction_sets}
        rules = {name: samples.call(functions[name], **self.targets[name]) for name in self.targets}
        for rule in rules.values():
            # `decide` compares these with the columns of a file that the rule is applied to.
            rule.columns = drop_default_names(samples.class_names)
        return self._print_rules(rules)

    def _print_rules(self, rules: dict[str, Any]) -> dict[str, Any]:
        for rule in rules.values():
            print_message(self._verbose, rule)
        return rules

    def save_rules(self, rules: dict[str, Any]) -> None:
        for name, path in self.paths.items():
            if name in self.targets:
                rules[name].save(path)
                print_message(self._verbose, f"Wrote {path}")
