import numpy as np
import pandas as pd
import pytest
from helpers import build_linear_model
from scipy import special

from keras_aradals import PredictionSets, Threshold, choose_threshold, prediction_sets

pytestmark = pytest.mark.once
DECIDE = "decide --predictions=p.csv"


@pytest.fixture
def table(shell):
    """Calibrated predictions of two classes, also saved as p.csv."""
    random = np.random.default_rng(0)
    p = special.expit(3 * random.normal(size=3000))
    label = np.where(random.random(3000) < p, "spam", "ham")
    frame = pd.DataFrame({"p_ham": 1 - p, "p_spam": p, "label": label, "zone": [*"aab"] * 1000})
    frame.to_csv("p.csv", index=False)
    return frame


def get_arrays(table):
    return table[["p_ham", "p_spam"]].to_numpy(), table.label.map({"ham": 0, "spam": 1}).to_numpy()


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--max_error=0.1 --per_class", {"max_error": 0.1, "per_class": True}),
        ("--max_error=0.1 --groups=zone", {"max_error": 0.1, "groups": [*"aab"] * 1000}),
        ("--min_precision=0.5 --class_prior=0.1", {"min_precision": 0.5, "class_prior": 0.1}),
        (
            "--min_precision=0.5 --class_prior=spam=0.1,ham=0.9",
            {"min_precision": 0.5, "class_prior": 0.1},
        ),
    ],
)
def test_decide_flags_give_threshold_of_python(shell, table, flags, options):
    shell.run(f"{DECIDE} {flags} --threshold=t.json")
    expected = choose_threshold(*get_arrays(table), **options).value
    np.testing.assert_allclose(Threshold.load("t.json").value, expected)


def test_decide_costs_write_decisions_of_least_cost(shell, table):
    shell.run(f"{DECIDE} --costs=false_negative=20,false_positive=4,defer=2 --output=out.csv")
    costs = np.stack([np.full(3000, 2), 20 * table.p_spam, 4 * table.p_ham])
    assert pd.read_csv("out.csv").decision.tolist() == (costs.argmin(axis=0) - 1).tolist()


def test_decide_unknown_label_counts_as_error(shell, table):
    table.loc[:59, "label"] = "other"
    table.to_csv("p.csv", index=False)
    shell.run(f"{DECIDE} --max_error=0.08 --coverage=0.9 --unknown_label=other --output=out.csv")
    result = pd.read_csv("out.csv")
    assert 0.05 < (result.class_name != result.label)[result.accepted].mean() < 0.08


def test_decide_saved_rules_apply_to_unlabelled_rows(shell, table):
    files = "--threshold=t.json --sets=s.json"
    shell.run(f"{DECIDE} --max_error=0.1 --coverage=0.95 {files}")
    table.drop(columns="label")[:50].to_csv("new.csv", index=False)
    shell.run(f"decide --predictions=new.csv {files} --output=out.csv")
    result, (p, y) = pd.read_csv("out.csv"), get_arrays(table)
    assert result.accepted.tolist() == list(p[:50].max(axis=1) >= Threshold.load("t.json").value)
    expected = prediction_sets(p, y, coverage=0.95).predict(p[:50])
    np.testing.assert_array_equal(result[["prediction_set_ham", "prediction_set_spam"]], expected)
    table[["p_spam", "p_ham"]].to_csv("new.csv")
    assert "in that order" in shell.get_error(
        f"decide --predictions=new.csv {files} --output=o.csv"
    )


def test_decide_saved_rules_export_only_with_their_model(shell, table):
    p, y = get_arrays(table)
    np.savez("data.npz", x=np.log(p), y=y, class_names=["ham", "spam"])
    for name, scale in (("user", 1), ("other", 2)):
        build_linear_model(scale * np.eye(2)).save(f"{name}.keras")
    files = "--threshold=t.json --sets=s.json"
    shell.run(f"decide --model=user.keras --data=data.npz --max_error=0.1 --coverage=0.9 {files}")
    table[["p_spam", "p_ham"]].to_csv("p.csv")
    assert "ham, spam, in that order" in shell.get_error(f"{DECIDE} {files} --output=out.csv")
    line = f"export --output=served {files}"
    assert "t.json" in shell.get_error(f"{line} --model=other.keras")
    shell.run(f"{line} --model=user.keras")
    response = shell.serve("served/1", np.log(p))
    for key, rule in (
        ("accepted", Threshold.load("t.json")),
        ("prediction_set", PredictionSets.load("s.json")),
    ):
        assert (response[key] == rule.predict(p)).mean() > 0.999


def test_decide_single_column_without_labels_gets_names_of_fit(shell, table):
    table[["p_spam", "label"]].to_csv("p.csv")
    shell.run(f"{DECIDE} --max_error=0.1 --threshold=t.json")
    table[["p_spam"]].to_csv("p.csv")
    shell.run(f"{DECIDE} --threshold=t.json --output=out.csv")
    expected = np.where(table.p_spam > 0.5, "spam", "ham")
    assert pd.read_csv("out.csv").class_name.tolist() == expected.tolist()


def test_decide_multilabel_rules_apply_to_unlabelled_files(shell):
    random, names = np.random.default_rng(0), ["joy", "fear"]
    p = special.expit(3 * random.normal(size=(500, 2)))
    y, scores = random.random(p.shape) < p, pd.DataFrame(p, columns=names).add_prefix("p_")
    scores.join(pd.DataFrame(y, columns=names).add_prefix("y_")).to_csv("p.csv")
    columns = "--task=multilabel --class_columns=p_* --label_column=y_*"
    shell.run(f"{DECIDE} {columns} --min_recall=0.9 --threshold=t.json")
    expected = choose_threshold(p, y, min_recall=0.9).predict(p[:20])
    scores[:20].to_csv("new.csv")
    np.savez("new.npz", logits=special.logit(p[:20]))
    for source in ("new.csv --class_columns=p_*", "new.npz"):
        shell.run(f"decide --predictions={source} --threshold=t.json --output=out.csv")
        result = pd.read_csv("out.csv")[["is_positive_joy", "is_positive_fear"]]
        np.testing.assert_array_equal(result, expected)


def test_decide_mask_rules_apply_to_unlabelled_arrays(shell):
    random = np.random.default_rng(0)
    p = special.expit(3 * random.normal(size=(100, 6, 6)))
    y = np.where(random.random(p.shape) < 0.1, 255, random.random(p.shape) < p)
    np.savez("p.npz", probabilities=p, labels=y)
    np.savez("new.npz", probabilities=p[:5])
    files = "--threshold=t.json --sets=s.json"
    shell.run(
        f"decide --predictions=p.npz {files} --min_recall=0.8 --coverage=0.9 --ignore_class=255"
    )
    line = f"decide --predictions=new.npz {files}"
    assert "an .npz file" in shell.get_error(f"{line} --output=out.csv")
    shell.run(f"{line} --output=out.npz")
    for rule in (
        choose_threshold(p, y, min_recall=0.8, ignore_class=255),
        prediction_sets(p, y, coverage=0.9, ignore_class=255),
    ):
        np.testing.assert_array_equal(np.load("out.npz")[rule.output_name], rule.predict(p[:5]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Pass a target to fit"),
        ("--max_error=0.1 --threshold=p.csv", "must end in .json"),
        ("--coverage=0.9 --class_prior=0.1", "needs a threshold to fit"),
        ("--max_error=0.1 --groups=region", "'region'"),
        ("--max_error=0.1 --unknown_label=oos", "which none has"),
        ("--costs=false_negativ=2,false_positive=1", "false_negativ"),
    ],
)
def test_decide_invalid_flags_raise(shell, table, flags, message):
    assert message in shell.get_error(f"{DECIDE} {flags}")
