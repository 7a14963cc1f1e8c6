"""The worked examples of docs/decisions.md.

reuse    an .npz file with a classifier's held-out `logits` and `labels`
intents  data_full.json of CLINC150 (github.com/clinc/oos-eval), which may be gzipped
census   the UCI Adult table as one CSV file with a header and the column `income`
"""

import argparse
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from scipy import special
from sklearn.feature_extraction.text import TfidfVectorizer

import keras_aradals as ka
from benchmarks import common
from keras_aradals.utils.types import Array

HELD_OUT_SAMPLES, SPLITS = 2000, 30
COSTS = {"false_negative": 5, "false_positive": 1, "defer": 0.5}


def train_classifier(x: Array, y: Array, epochs: int) -> keras.Model:
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(128, "relu"), keras.layers.Dense(int(y.max()) + 1, "softmax")]
    model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
    model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy")
    model.fit(x, y, batch_size=128, epochs=epochs, verbose=0)
    return model


def print_split_means(
    header: list[str],
    evaluate: Callable[[Array, Array], dict[str, list[Any]]],
    num_samples: int,
    held_out_count: int | None = None,
) -> None:
    """Print the mean of `evaluate(held_out, test)` over random splits, by default into halves."""
    random, sizes = np.random.default_rng(0), [held_out_count or num_samples // 2]
    results = [evaluate(*np.split(random.permutation(num_samples), sizes)) for _ in range(SPLITS)]
    means = {name: np.mean([result[name] for result in results], axis=0) for name in results[0]}
    common.print_table(header, [[name, *values.tolist()] for name, values in means.items()])


def run_reuse(path: Path, page_path: Path | None) -> None:
    """Compare ways to spend held-out samples on a calibrator and on a threshold for 2% error."""
    with np.load(path) as file:
        p, y = special.softmax(file["logits"].astype("float32"), axis=1), file["labels"]

    def evaluate(held_out: Array, test: Array) -> dict[str, list[Any]]:
        results = {}
        for count in (len(held_out) // 2, len(held_out) // 10, len(held_out)):
            calibrator = ka.calibrate(p[held_out[:count]], y[held_out[:count]], verbose=0)
            calibrated = keras.ops.convert_to_numpy(calibrator(p))
            is_split = count < len(held_out)
            scores, rows = (calibrated, held_out[count:]) if is_split else (p, held_out)
            accepted = np.zeros(len(test), bool)
            with contextlib.suppress(ValueError):
                accepted = ka.choose_threshold(scores[rows], y[rows]).predict(scores[test])
            errors = np.sum(accepted & (scores[test].argmax(axis=1) != y[test]))
            nll = -np.log(calibrated[test, y[test]]).mean()
            results[f"{count}; {len(rows)}"] = [
                accepted.mean(),
                errors / max(accepted.sum(), 1),
                nll,
            ]
        return results

    header = ["Samples of the calibrator; of the threshold", "Coverage", "Error", "NLL"]
    print_split_means(header, evaluate, len(y), HELD_OUT_SAMPLES)


def run_intents(path: Path, page_path: Path | None) -> None:
    """Route queries at 5% error, where an eighth of them belong to no intent."""
    parts = {name: np.array(rows) for name, rows in pd.read_json(path, typ="series").items()}
    names, labels = np.unique(parts["train"][:, 1], return_inverse=True)
    vectorizer = TfidfVectorizer(max_features=3000, dtype=np.float32)
    model = train_classifier(vectorizer.fit_transform(parts["train"][:, 0]).toarray(), labels, 6)
    texts, y = np.concatenate([parts[name] for name in ("val", "test", "oos_val", "oos_test")]).T
    outputs = model.predict(vectorizer.transform(texts).toarray(), 512, verbose=0)
    p, is_error = pd.DataFrame(outputs, columns=names), names[outputs.argmax(axis=1)] != y

    def evaluate(held_out: Array, test: Array) -> dict[str, list[Any]]:
        results = {}
        for name, rows in {"Dropped": held_out[y[held_out] != "oos"], "Counted": held_out}.items():
            rule = ka.choose_threshold(p.iloc[rows], y[rows], max_error=0.05, unknown_label="oos")
            accepted = rule.predict(p.iloc[test])
            rates = accepted, is_error[test][accepted], accepted[y[test] == "oos"]
            results[name] = [values.mean() for values in rates]
        return results

    header = ["Out-of-scope queries", "Accepted", "Error", "Out-of-scope queries accepted"]
    print_split_means(header, evaluate, len(y))
    if page_path:
        ka.audit(p, y, unknown_label="oos", verbose=0).to_html(page_path)


def run_census(path: Path, page_path: Path | None) -> None:
    """Flag high incomes with a recall in every group, a precision under a prior, or least cost."""
    table = pd.read_csv(path).sample(frac=1, random_state=0)
    labels = table.pop("income").str.startswith(">").to_numpy(int)
    features = pd.get_dummies(table.drop(columns=["sex", "race"])).astype("float32")
    numeric, size = table.select_dtypes("number").columns, len(table) // 3
    features[numeric] = (features[numeric] - features[numeric].mean()) / features[numeric].std()
    model = train_classifier(features.to_numpy()[:size], labels[:size], 5)
    p = model.predict(features.to_numpy()[size:], 512, verbose=0)
    y, attributes = labels[size:], table[["sex", "race"]][size:]
    sex = attributes["sex"].to_numpy(str)

    def decide(held_out: Array, test: Array, **options: Any) -> Array:
        return ka.choose_threshold(p[held_out], y[held_out], **options).predict(p[test])

    def evaluate_recall(held_out: Array, test: Array) -> dict[str, list[Any]]:
        results = {}
        for name, groups in {"Overall": None, "groups=sex": sex[held_out]}.items():
            flags = decide(held_out, test, min_recall=0.8, groups=groups)
            positives = [(y[test] == 1) & (sex[test] == value) for value in ("Female", "Male")]
            results[name] = [flags.mean(), *(flags[mask].mean() for mask in positives)]
        return results

    def evaluate_precision(held_out: Array, test: Array) -> dict[str, list[Any]]:
        results = {}
        for prior in (None, 0.05):
            flags = decide(held_out, test, min_precision=0.6, class_prior=prior)
            false_rate, recall = (flags[y[test] == label].mean() for label in (0, 1))
            results[f"class_prior={prior}"] = [recall / (recall + 19 * false_rate), recall]
        return results

    def evaluate_costs(held_out: Array, test: Array) -> dict[str, list[Any]]:
        miss, false_alarm, defer = COSTS.values()
        cost_table = np.array([[0, miss], [false_alarm, 0], [defer, defer]])
        rules = {"Top class": p[test].argmax(axis=1), "costs": decide(held_out, test, costs=COSTS)}
        return {
            name: [cost_table[decisions, y[test]].mean(), np.mean(decisions < 0)]
            for name, decisions in rules.items()
        }

    print_split_means(["min_recall=0.8", "Flagged", "Women", "Men"], evaluate_recall, len(y))
    print_split_means(
        ["min_precision=0.6", "Precision at 5%", "Recall"], evaluate_precision, len(y)
    )
    print_split_means(["Decision", "Cost", "Deferred"], evaluate_costs, len(y))
    if page_path:
        report = ka.audit(p, y, groups=attributes, class_names=["<=50K", ">50K"], verbose=0)
        report.to_html(page_path)


def main() -> None:
    examples = {"reuse": run_reuse, "intents": run_intents, "census": run_census}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("example", choices=examples)
    parser.add_argument("data", type=Path)
    parser.add_argument("--page", type=Path, help="for intents and census, the audit's HTML file")
    arguments = parser.parse_args()
    examples[arguments.example](arguments.data, arguments.page)


if __name__ == "__main__":
    main()
