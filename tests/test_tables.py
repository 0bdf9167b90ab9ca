"""Tables as people save them, and whether they make sense as bandits."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
import torch

from ensemble_torch.lab.cli import main
from ensemble_torch.lab.experiments import building, experiment
from ensemble_torch.lab.tables import RiskyMushroomEnvironment, TableEnvironment
from ensemble_torch.tables import limits

ROWS = 40
random = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "height": random.normal(1.7, 0.3, ROWS).round(3),
        "count": random.integers(-50, 50, ROWS),
        "city": random.choice(["Zürich", "Oslo", "Lima"], ROWS),
        "label": random.choice(["dog", "cat", "bird"], ROWS),
    }
)
CLEAN = TABLE.to_csv(index=False, lineterminator="\n")
HEADER, *BODY = CLEAN.splitlines()


def lines(*rows):
    return "\n".join(rows) + "\n"


def changed(column, place, value):
    table = TABLE.astype(object)
    table.loc[place, column] = value
    return table


@pytest.fixture
def read(tmp_path):
    def read(content, label="label", name="table.csv", make=TableEnvironment, **settings):
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return make(tmp_path / name, label, **settings)

    return read


def assert_is_the_table(environment):
    numbers = TABLE[["height", "count"]]
    x = np.hstack([(numbers - numbers.mean()) / numbers.std(ddof=0), pd.get_dummies(TABLE.city)])
    np.testing.assert_allclose(environment.x, x, atol=1e-12)
    assert environment.encoding.arms == ("bird", "cat", "dog")
    assert [environment.encoding.arms[arm] for arm in environment.labels] == list(TABLE.label)


SAME = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " "),
    "aligned with spaces": TABLE.to_string(index=False),
    "space after separator": CLEAN.replace(",", ", "),
    "space after semicolon": CLEAN.replace(",", "; "),
    "BOM": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "blank rows": lines(HEADER, "", *BODY[:5], "", "  ", *BODY[5:], "", ""),
    "separator-only rows": lines(",,,", HEADER, ",,,", *BODY[:5], ",", *BODY[5:], ",,,,,,,"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator below the header": lines(HEADER, *(row + "," for row in BODY)),
    "trailing separator in the header": lines(HEADER + ",", *BODY),
    "quoted": TABLE.to_csv(index=False, quoting=1),
    "other letter case": lines(HEADER.upper(), *BODY),
    "pandas index": TABLE.to_csv(),
    "decomposed accent": CLEAN.replace("ü", "u\u0308", 1),
}


@pytest.mark.parametrize("form", SAME)
def test_ordinary_forms_need_no_flag(read, form):
    assert_is_the_table(read(SAME[form]))


def test_gzip_and_parquet(read):
    assert_is_the_table(read(gzip.compress(CLEAN.encode()), name="table.csv.gz"))
    pytest.importorskip("pyarrow")
    assert_is_the_table(read(TABLE.to_parquet(), name="table.parquet"))


MENDED = {
    "decimal commas": (TABLE.to_csv(index=False, sep=";", decimal=","), {"decimal": ","}),
    "quoted decimal commas": (TABLE.to_csv(index=False, decimal=","), {"decimal": ","}),
    "title": (lines("Survey of pets", HEADER, *BODY), {"skip_rows": 1}),
    "padded title": (lines("Survey,,,", ",,,", HEADER, *BODY), {"skip_rows": 2}),
    "title with a comma": (lines("Pets, 2024", "", HEADER, *BODY), {"skip_rows": 2}),
    "empty first line": (lines("", HEADER, *BODY), {"skip_rows": 1}),
    "no header": (lines(*BODY), {"no_header": True, "label": "4"}),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "utf-16": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    "bars": (CLEAN.replace(",", "|").replace("height", "height, m"), {"separator": "|"}),
}


@pytest.mark.parametrize("form", MENDED)
def test_the_message_names_the_flag_that_mends_the_file(read, form):
    content, settings = MENDED[form]
    with pytest.raises(ValueError, match="--" + next(iter(settings)).replace("_", "-")):
        read(content)
    assert_is_the_table(read(content, **settings))


def test_a_first_row_of_data_is_not_taken_for_the_header(read):
    with pytest.raises(ValueError, match=r"is data, not a header.*from 1 to 4"):
        read(lines(*BODY), label=TABLE.label[0])


@pytest.mark.parametrize("value", ["tall", "inf", "-Infinity", "1e999", "#DIV/0!", "1_000", "5%"])
def test_a_bad_number_is_named_with_its_column_and_row(read, value):
    header, *body = changed("height", 6, value).to_csv(index=False).splitlines()
    with pytest.raises(ValueError, match=f"column 'height', row 10: '{value}' is"):
        read(lines("Title", header, "", *body), skip_rows=1)


@pytest.mark.parametrize("value", ["", "?", "NA", "NaN"])
def test_a_missing_number_becomes_the_mean_and_a_flag(read, value):
    environment = read(changed("height", 6, value))
    assert environment.x[6, 0] == 0
    assert environment.x[:, 1].nonzero().tolist() == [[6]]
    assert "with missing values (1): 'height'" in environment.describe()


@pytest.mark.parametrize("spelling", [str.upper, "{}.".format, "{} ".format, " ".join])
def test_classes_that_look_alike_are_merged_and_reported(read, spelling):
    odd = spelling(TABLE.label[3])
    environment = read(changed("label", 3, odd))
    assert_is_the_table(environment)
    [warning] = [line for line in environment.describe().splitlines() if "warning" in line]
    assert repr(odd) in warning and repr(TABLE.label[3]) in warning


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (range(1, ROWS + 1), "identifier"),
        (np.arange(ROWS, dtype=float), "identifier"),
        ([f"user-{row}" for row in range(ROWS)], "identifier"),
        ([f"A remark, number {row}" for row in range(ROWS)], "free text"),
        (["2024-03-01", "2024-03-02"] * (ROWS // 2), "dates"),
        (["1/3/24 10:00", "2/3/24 11:00"] * (ROWS // 2), "dates"),
        (7, "constant"),
    ],
)
def test_useless_columns_are_left_out_and_reported(read, values, reason):
    environment = read(TABLE.assign(extra=values))
    assert_is_the_table(environment)
    assert reason in environment.describe().split("left out: 'extra'")[1]


def test_the_description_says_what_was_understood(read):
    counts = TABLE.label.value_counts()
    assert read(TABLE.assign(leak=TABLE.label), ignore=["LEAK"]).describe().splitlines() == [
        "40 rows, 5 features, label 'label'",
        f"classes (3): 'bird' ({counts.bird}), 'cat' ({counts['cat']}), 'dog' ({counts.dog})",
        "numeric, standardised (2): 'height', 'count'",
        "text, one-hot (1): 'city'",
        "left out: 'LEAK' (as asked)",
    ]


def test_numeric_classes_are_arms_in_order_of_value(read):
    environment = read(TABLE.assign(label=["10", "2", "-1", "2.0"] * 10))
    assert environment.encoding.arms == ("-1", "2", "10")
    assert environment.labels[:4].tolist() == [2, 1, 0, 1]


PRICES = pd.DataFrame({"x": [0, 1, 5] * 200, "label": [7 * n for n in range(150)] * 4})
REFUSED = [
    (CLEAN, {"label": "kind"}, "no column 'kind'; the columns are 'height', 'count'"),
    (CLEAN, {"ignore": ["town"]}, "no column 'town'"),
    (CLEAN, {"ignore": ["label"]}, "cannot be ignored"),
    (changed("label", 4, ""), {}, "column 'label', row 6: an empty or missing value"),
    (TABLE.assign(label="cat"), {}, "'label' is constant"),
    (CLEAN, {"label": "height"}, "'height' is continuous"),
    (PRICES, {}, "'label' is continuous"),
    (TABLE.assign(label=[f"n{row}" for row in range(ROWS)]), {}, "looks like an identifier"),
    (TABLE[["label"]].assign(same=1), {}, "no usable column"),
    ("", {}, "cannot read"),
    (lines(HEADER), {}, "no rows of data"),
    (lines(HEADER, *BODY, HEADER, *BODY), {}, "row 42 repeats the header"),
    (CLEAN.replace("count", "height"), {}, "'height' appears twice"),
    (lines(HEADER, *BODY[:3], "1.5,Oslo,cat", *BODY), {}, "row 5 has fewer values"),
    (lines(HEADER, *BODY[:3], "1,5,3,Oslo,cat", *BODY), {}, "'Oslo', 'cat' has more values"),
    (lines(HEADER, *BODY[:3], '1.5,3,"Oslo,cat', *BODY), {}, "quoted value is not closed"),
    (lines(HEADER, '1.5,3,"Os"lo,cat', *BODY), {}, "not closed properly"),
    (lines(HEADER, '1.5,3,"Oslo,cat', *BODY, '1,2,"Lima",dog', *BODY), {}, "inside quotes"),
    (CLEAN, {"decimal": ","}, "row 2: .* has a point"),
    (CLEAN, {"decimal": ";"}, "decimal mark must be"),
    (CLEAN, {"separator": "(a|b)*"}, "one character, tab or space"),
    (CLEAN, {"skip_rows": -1}, "skip_rows must be"),
    (CLEAN, {"skip_rows": 500}, "cannot read"),
    (CLEAN, {"encoding": "klingon"}, "--encoding"),
    (gzip.compress(CLEAN.encode())[:-20], {"name": "cut.csv.gz"}, "cannot read"),
    (CLEAN, {"name": "text.parquet"}, "cannot read|needs pyarrow"),
]


@pytest.mark.parametrize(("content", "settings", "message"), REFUSED, ids=[r[2] for r in REFUSED])
def test_refusals(read, content, settings, message):
    with pytest.raises(ValueError, match=message):
        read(content, **settings)


@pytest.mark.parametrize(
    ("limit", "size", "what"),
    [
        ("MAX_ROWS", ROWS, "rows"),
        ("MAX_FEATURES", 5, "features"),
        ("MAX_CLASSES", 3, "classes"),
        ("MAX_CELLS", 5 * ROWS, "values"),
    ],
)
def test_limits_are_exact(read, monkeypatch, limit, size, what):
    monkeypatch.setattr(limits, limit, size)
    assert_is_the_table(read(CLEAN))
    monkeypatch.setattr(limits, limit, size - 1)
    with pytest.raises(ValueError, match=f"too many {what}.*the limit is {size - 1}"):
        read(CLEAN)


def test_blank_rows_do_not_hide_a_table_that_is_too_long(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", ROWS - 5)
    with pytest.raises(ValueError, match="too many rows"):
        read(CLEAN.replace("\n", "\n\n"))


def test_risky_mushroom_finds_the_edible_class(read):
    table = TABLE.assign(label=["safe", "deadly"] * 20)
    environment = read(table, make=RiskyMushroomEnvironment, edible="Safe")
    assert torch.equal(environment.labels, torch.arange(ROWS) % 2)
    with pytest.raises(ValueError, match="edible = 'e'; found 'deadly', 'safe'"):
        read(table, make=RiskyMushroomEnvironment)


def test_the_command_refuses_a_file_and_then_runs_it_with_the_flag(tmp_path, capsys):
    path, out = tmp_path / "mes données (2).csv", tmp_path / "out"
    hostile = TABLE.replace({"cat": "$x^$ <b>", "dog": "=1+1"}).rename(columns={"city": "../{0}"})
    hostile.to_csv(path, index=False, sep=";", decimal=",")
    command = ["run", str(path), "--label", "Label", "--steps", "5", "--runs", "2"]
    command += ["--out", str(out)]
    assert main(command) == 2
    assert "--decimal ','" in capsys.readouterr().err and not out.exists()
    assert main([*command, "--decimal", ","]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ["40 rows", "'$x^$ <b>'", "'=1+1'", "'../{0}'"])
    assert len(json.loads((out / "summary.json").read_text())["agents"]) == 3


def test_an_experiment_file_takes_the_reading_settings(tmp_path):
    TABLE.assign(leak=TABLE.label).to_csv(tmp_path / "t.csv", sep=";", decimal=",", index=False)
    (tmp_path / "e.toml").write_text(
        '[environment]\nkind = "table"\npath = "t.csv"\nlabel = "label"\nignore = ["leak"]\n'
        'decimal = ","\n[agents.es]\nkind = "es"\n'
    )
    assert_is_the_table(building.environment(experiment.load(tmp_path / "e.toml")))
