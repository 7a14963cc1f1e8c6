import csv
import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from keras_aradals.cli.predictions import read_prediction_file
from keras_aradals.datasets.prediction_files import UNLABELLED
from keras_aradals.datasets.prediction_outputs import write_probabilities
from keras_aradals.datasets.tables import parse_numbers

pytestmark = pytest.mark.once
P, Y = np.array([[0.7, 0.25, 0.05], [0.1, 0.2, 0.7], [0.3, 0.6, 0.1]]), [0, 2, 1]
NAMES = ["cat", "café", "dog"]
PLAIN = "cat,café,dog,label\n0.7,0.25,0.05,cat\n0.1,0.2,0.7,dog\n0.3,0.6,0.1,café\n"
FRAME = pd.DataFrame(P, columns=NAMES).assign(label=np.array(NAMES)[Y])


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text, encoding="utf-8", **options):
        (tmp_path / "p.csv").write_bytes(text.encode(encoding))
        return read_prediction_file(tmp_path / "p.csv", **options)

    return write_and_read


@pytest.fixture
def read_arrays(tmp_path):
    def save_and_read(**arrays):
        np.savez(tmp_path / "p.npz", **arrays)
        return read_prediction_file(tmp_path / "p.npz")

    return save_and_read


def make_predictions(columns, row_count=400):
    """Return a frame of calibrated probabilities, and their labels."""
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(row_count, len(columns)))
    y = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    return pd.DataFrame(special.softmax(logits, axis=1), columns=columns), y


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeffsep=;\r\nMy model;;;\r\n\r\n"
        + PLAIN.replace(",", ";").replace(".", ",")
        + ";;;\r\n",
        'Class,pets\n"A title,\non two lines"\n' + PLAIN.replace("cat\n", "cat\n  \n"),
        PLAIN.replace(",", "\t").replace("label", "True Label").replace("\tdog\n", "\t DOG \n"),
        PLAIN.replace("0.7", "70%").replace("0.05", "5.0E-02").replace("0.2,", '"0,2",'),
        PLAIN.replace("\n", ",\r"),
        FRAME.to_csv(quoting=csv.QUOTE_ALL),
        FRAME.to_csv(quoting=csv.QUOTE_NONNUMERIC).replace(",", ", "),
        FRAME.assign(note='#1, "two"\r\n3,0.5').to_csv(),
        FRAME.assign(label=np.float32(Y)).to_csv(),
        FRAME.rename(columns={name: f"P({name})" for name in NAMES}).to_csv(),
        FRAME.rename(columns={name: f"{name} chance" for name in NAMES}).to_csv(),
        FRAME.assign(confidence=P.max(axis=1), predicted=[0, 1, 1], note="a;1;2").to_csv(),
        FRAME.add_prefix("p_").assign(y_true=Y, p_label="dog", age=[0.5, 0.1, 0.9]).to_csv(),
    ],
)
def test_table_in_any_dialect_gives_same_predictions(read_text, text):
    file = read_text(text)
    np.testing.assert_allclose(file.scores, P)
    assert file.labels.tolist() == Y and file.class_names == NAMES


@pytest.mark.parametrize("prefix", ["", "p_"])
@pytest.mark.parametrize("has_names", [False, True])
@pytest.mark.parametrize("extra_name", ["reviewed", "p_value"])
@pytest.mark.parametrize("scale", [0, 0.002, 0.04, 1])
def test_table_with_extra_column_never_gains_class(read_text, prefix, has_names, extra_name, scale):
    frame, y = make_predictions(NAMES)
    table = frame.add_prefix(prefix).assign(label=np.array(NAMES)[y] if has_names else y)
    table.insert(0, extra_name, scale * np.random.default_rng(1).random(len(y)))
    if (prefix and extra_name == "reviewed") or (has_names and not prefix):
        assert read_text(table.to_csv()).class_names == NAMES
    elif scale or not prefix:
        with pytest.raises(ValueError, match="--class_columns"):
            read_text(table.to_csv())
    file = read_text(table.to_csv(), class_columns=list(table.columns[1:4]))
    assert file.labels.tolist() == y.tolist()
    np.testing.assert_allclose(file.scores, frame)


@pytest.mark.parametrize(
    ("columns", "is_inferred"),
    [(["logit_a", "logit_b", "logit_c"], True), (list("abc"), False), (["z"], False)],
)
def test_logits_beside_numeric_column_exclude_it_or_ask(read_text, columns, is_inferred):
    frame, y = make_predictions(columns)
    table = np.log(frame / 2).assign(label=y % 2 if columns == ["z"] else y, id=range(len(y)))
    text = table.assign(age=np.linspace(18.5, 70, len(y))).to_csv()
    if is_inferred:
        assert read_text(text, logits=True).class_names == list("abc")
    else:
        with pytest.raises(ValueError, match="--class_columns"):
            read_text(text, logits=True)


@pytest.mark.parametrize("decimals", [2, 3, 17])
@pytest.mark.parametrize("class_count", [2, 12, 150])
def test_numbered_columns_in_text_order_are_sorted(read_text, class_count, decimals):
    frame, y = make_predictions([f"prediction_{index}" for index in range(class_count)])
    frame = frame.round(max(decimals, 3 * (class_count > 12)))
    file = read_text(frame.sort_index(axis=1).assign(label=y).to_csv())
    np.testing.assert_allclose(file.scores, frame)
    assert file.labels.tolist() == y.tolist()


@pytest.mark.parametrize(
    ("header", "labels", "expected", "names"),
    [
        ("0,1,2", "0 2 1", Y, ["0", "1", "2"]),
        ("p1,p2,p3", "1 3 2", Y, ["1", "2", "3"]),
        (
            "p_class_a,p_class_b,p_class_c",
            "class_a class_c class_b",
            Y,
            ["class_a", "class_b", "class_c"],
        ),
        ("win,draw,loss", "win loss NA", [0, 2, UNLABELLED], ["win", "draw", "loss"]),
        ("win,draw,loss", "0 2 1", Y, ["win", "draw", "loss"]),
        ("a,A,None", "a None A", Y, ["a", "A", "None"]),
    ],
)
def test_labels_match_columns_by_name_or_index(read_text, header, labels, expected, names):
    rows = [f"{','.join(map(str, p))},{y}" for p, y in zip(P, labels.split(), strict=True)]
    file = read_text("\n".join([f"{header},y", *rows]))
    assert file.labels.tolist() == expected and file.class_names == names


def test_two_columns_named_win_and_loss_are_both_classes(read_text):
    frame, y = make_predictions(["win", "loss"])
    file = read_text(frame.assign(label=y).to_csv(index=False))
    np.testing.assert_allclose(file.scores, frame)
    assert file.labels.tolist() == y.tolist()
    with pytest.raises(ValueError, match="higher scores for win"):
        read_text(frame.assign(label=1 - y).to_csv(index=False))


@pytest.mark.parametrize(
    ("column", "labels", "expected"),
    [
        ("0", ["1", "0"], [1, 0]),
        ("score", ["TRUE", "FALSE"], [1, 0]),
        ("score", ["1", "-1"], [1, 0]),
        ("p_ham", ["ham", "spam"], [1, 0]),
        ("p_negative", ["negative", "positive"], [1, 0]),
        *((name, ["0", "1"], [1, 0]) for name in ("prob_0", ".pred_0", "pred_proba_0")),
    ],
)
def test_single_column_scores_its_named_or_positive_class(read_text, column, labels, expected):
    file = read_text(f"{column},target\n0.9,{labels[0]}\n0.2,{labels[1]}\n")
    assert file.scores.tolist() == [[0.9], [0.2]] and file.labels.tolist() == expected


@pytest.mark.parametrize("column", ["p_negative", "p_healthy", "win"])
def test_single_column_of_class_0_needs_class_names(read_text, column):
    frame, y = make_predictions([column, "other"])
    text = frame[[column]].assign(label=y).to_csv()
    with pytest.raises(ValueError, match="scores the second class"):
        read_text(text)
    assert read_text(text, class_names=["1", "0"]).labels.tolist() == (1 - y).tolist()


@pytest.mark.parametrize("row_count", [60, 400])
def test_index_labels_with_reversed_columns_need_class_columns(read_text, row_count):
    frame, y = make_predictions(["p_cat", "p_dog", "p_fox", "p_owl"], row_count)
    text = frame.iloc[:, ::-1].assign(label=y).to_csv()
    with pytest.raises(ValueError, match=r"class order owl, fox, dog, cat.*--class_columns"):
        read_text(text)
    file = read_text(text, class_columns=list(frame))
    assert np.allclose(file.scores, frame) and file.labels.tolist() == y.tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + PLAIN.replace("0.7,dog", "0.7,emu"), "'emu' in line 5"),
        (PLAIN.replace("0.2,", "#DIV/0!,"), "'#DIV/0!'.* in line 3"),
        (PLAIN + "\n1.1,1.05,0.85,\n", "sum to 1.* in line 6"),
        (PLAIN.replace("0.6", "0,6"), "4 cells.* line 4"),
        (PLAIN.replace("0.", "0,"), "4 cells.* line 2"),
        (PLAIN.replace("0.2,", "nan,"), "nan.* in line 3"),
        (PLAIN.replace("0.2,", ","), "nan.* in line 3"),
        ("p,label\n0.1,0\ninf,1\n0.2,1\n", r"\[inf\] in line 3"),
        (PLAIN.replace("label", "answer"), "--label_column"),
        (FRAME.assign(target=Y).to_csv(), "the labels .'label', 'target'"),
        (FRAME.drop(columns="dog").to_csv(), "--class_columns"),
        (FRAME.join(FRAME[NAMES].add_prefix("new_")).to_csv(), r"and \(new_cat"),
        ("label,score\nspam,0.9\nham,0.2\n", "scores the second class"),
        ("label,score\n1,0.9\n0,0.8\n", "--class_columns"),
        ("cat,dog,label\n", "no rows"),
        ("", "an empty file"),
    ],
)
def test_invalid_or_ambiguous_table_raises_with_cause(read_text, text, message):
    with pytest.raises(ValueError, match=message):
        read_text(text)


def test_options_resolve_ambiguous_table(read_text, tmp_path):
    text = "answer,b,a,c\nspam,-2.5,3,1\nham,1.5,0,1\n"
    options = {"class_columns": ["a", "b"], "class_names": ["ham", "spam"], "logits": True}
    file = read_text(text, label_column="answer", **options)
    assert file.scores.tolist() == [[3, -2.5], [0, 1.5]] and file.labels.tolist() == [1, 0]
    with pytest.raises(ValueError, match="--encoding"):
        read_text(PLAIN, "cp1252")
    assert read_prediction_file(tmp_path / "p.csv", encoding="cp1252").class_names == NAMES
    (tmp_path / "p.csv.gz").write_bytes(gzip.compress(PLAIN.encode()))
    assert read_prediction_file(tmp_path / "p.csv.gz").labels.tolist() == Y


def test_class_with_only_0_and_1_keeps_its_column(read_text):
    file = read_text("a,b,c,label\n" + "0.5,0.5,0,a\n" * 9 + "0,0,1,c\n")
    assert file.class_names == ["a", "b", "c"] and file.labels[-1] == 2


def test_labels_with_commas_survive_decimal_commas(read_text):
    file = read_text("a,b;a.b;label\n0,5;0,5;a,b\n0,25;0,75;a.b\n")
    assert file.labels.tolist() == [0, 1] and file.scores[1].tolist() == [0.25, 0.75]


def test_large_table_with_different_chunks_is_read_whole(read_text):
    # pandas infers the types of each chunk of rows separately.
    file = read_text("a,b,label\n" + "0.25,0.75,b\n" * 300_000 + "25%,75%,\n" * 300_000)
    assert (file.scores == [0.25, 0.75]).all()
    assert file.labels.tolist() == [1] * 300_000 + [UNLABELLED] * 300_000


@given(st.sampled_from([",", ";", "\t"]), st.lists(st.text(' ,;"#\nx1'), min_size=3, max_size=3))
def test_table_with_any_text_column_gives_same_predictions(tmp_path_factory, sep, notes):
    path = tmp_path_factory.mktemp("table") / "p.csv"
    FRAME.assign(note=notes).to_csv(path, sep=sep, decimal="," if sep == ";" else ".")
    file = read_prediction_file(path)
    assert np.allclose(file.scores, P) and file.labels.tolist() == Y


@given(st.floats(-1e30, 1e30))
def test_parse_numbers_accepts_either_decimal_mark(value):
    cells = pd.DataFrame([[repr(value), f" {value!r} ".replace(".", ",")]])
    np.testing.assert_allclose(parse_numbers(cells), [[value, value]], rtol=1e-9, atol=1e-300)


def test_multilabel_table_pairs_columns_by_name(read_text):
    text = "p_joy,p_fear,y_Fear,y_Joy\n0.9,0.8,TRUE,0\n0.1,0.2,,\n"
    file = read_text(text, task="multilabel", class_columns=["p_*"], label_column="y_*")
    assert file.class_names == ["joy", "fear"] and file.labels[file.is_labelled].tolist() == [
        [0, 1]
    ]
    with pytest.raises(ValueError, match="unknown label 'fear'"):
        read_text(
            text.replace("Fear", "feer"),
            task="multilabel",
            class_columns=["p_*"],
            label_column="y_*",
        )
    with pytest.raises(ValueError, match="--class_columns='p_"):
        read_text(text, task="multilabel", label_column="y_*")


@pytest.mark.parametrize("key", ["y_proba", "y_score", "probabilities"])
@pytest.mark.parametrize("dtype", [int, float])
def test_npz_with_predicted_classes_uses_probabilities(read_arrays, key, dtype):
    y_true, y_pred = np.array([0, 0, 1]), np.array([0, 1, 1], dtype)
    file = read_arrays(y_true=y_true, y_pred=y_pred, **{key: [0.1, 0.6, 0.9]})
    assert file.scores.tolist() == [[0.1], [0.6], [0.9]] and file.labels.tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match="Received: y_true, y_pred"):
        read_arrays(y_true=y_true, y_pred=y_pred)


def test_npz_round_trips_through_both_formats(read_arrays, tmp_path):
    file = read_arrays(logits=np.log(P), labels=np.eye(3)[Y], class_names=NAMES)
    assert file.logits and file.labels.tolist() == Y
    for name in ("again.npz", "again.csv"):
        write_probabilities(tmp_path / name, file, P[::-1])
        result = read_prediction_file(tmp_path / name)
        assert np.allclose(result.scores, P[::-1]) and not result.logits
        assert result.labels.tolist() == Y and result.class_names == NAMES


def test_written_table_keeps_dialect_and_escapes_formulas(read_text, tmp_path):
    file = read_text("id;note;=a;b;label;size\n007;@SUM(1);0,5;0,5;=a;-1,5\n8;+x;0,25;0,75;;-x\n")
    write_probabilities(tmp_path / "out.csv", file, np.array([[0.125, 0.875], [1, 0]]))
    assert (tmp_path / "out.csv").read_text("utf-8").splitlines() == [
        "\ufeffid;note;'=a;b;label;size",
        "007;'@SUM(1);0,125;0,875;'=a;-1,5",
        "8;'+x;1,0;0,0;;'-x",
    ]
    assert read_prediction_file(tmp_path / "out.csv").class_names == ["=a", "b"]
    write_probabilities(tmp_path / "out.tsv", read_text(PLAIN), P)
    assert (tmp_path / "out.tsv").read_text("utf-8-sig") == PLAIN.replace(",", "\t")


def test_written_table_renames_derived_columns(read_text, tmp_path):
    frame, y = make_predictions(["p_cat", "p_café", "p_dog"])
    before, after = frame.to_numpy(), frame.to_numpy()[:, ::-1]
    table = frame.assign(
        label=y,
        prediction=np.array(NAMES)[before.argmax(axis=1)],
        y_pred=before.argmax(axis=1),
        confidence=before.max(axis=1).round(2),
        entropy=special.entr(before).sum(axis=1),
        guess=before.argmax(axis=1),
        credit_score=range(len(y)),
        prediction_id=range(len(y)),
    )
    stale = write_probabilities(tmp_path / "out.csv", read_text(table.to_csv(index=False)), after)
    assert stale == ["prediction", "y_pred", "confidence", "entropy", "guess"]
    result = pd.read_csv(tmp_path / "out.csv")
    expected = [f"uncalibrated_{name}" if name in stale else name for name in table]
    assert list(result) == expected and np.allclose(result[frame.columns], after)
