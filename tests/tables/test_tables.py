"""Tables as people save them, and whether they make sense as bandits."""

import gzip
import io
import json
import re
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import ensemble_torch as et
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
SCATTERED = random.permutation(500)[:ROWS]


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
    "shuffled index": TABLE.set_axis(SCATTERED).to_csv(),
    "index of two levels": TABLE.set_axis([SCATTERED % 3, SCATTERED]).to_csv(),
    "index saved twice": TABLE.assign(**{"Unnamed: 0": SCATTERED}).to_csv(),
    "index that was reset": TABLE.set_axis(SCATTERED).reset_index().to_csv(index=False),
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
    "comma in a name": (CLEAN.replace(",", ";").replace("height", "height, m"), {"separator": ";"}),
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
        ([f"{row % 24}:{row:02}" for row in range(ROWS)], "times"),
        (np.delete(np.arange(ROWS + 3), [4, 9, 20]), "row number"),
        (1_700_000_000 + np.arange(ROWS) ** 2, "row number"),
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


def warnings_in(environment):
    return [line for line in environment.describe().splitlines() if line.startswith("warning")]


def test_an_unnamed_index_is_reported_and_can_be_kept(read):
    content = TABLE.set_axis(SCATTERED).to_csv()
    assert "left out: '1' (the file's index)" in read(content).describe()
    assert_is_the_table(read(content, ignore=["1"]))
    assert read(content, numbers=["1"]).encoding.features == 6


def test_a_parquet_files_named_index_is_reported_and_can_be_used(read):
    pytest.importorskip("pyarrow")
    content = TABLE.set_index(pd.Index(SCATTERED, name="user")).to_parquet()
    environment = read(content, name="t.parquet")
    assert_is_the_table(environment)
    assert "left out: 'user' (the file's index)" in environment.describe()
    assert_is_the_table(read(TABLE.set_index("label").to_parquet(), name="t.parquet"))


@pytest.mark.parametrize("column", ["height", "city", "label"])
@pytest.mark.parametrize("last", [4, 30])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_ditto_marks_are_refused_with_their_rows(read, column, last, end):
    content = changed(column, [3, last], "DITTO").to_csv(index=False, lineterminator=end)
    with pytest.raises(ValueError, match=f"row 5 has a lone quotation mark.* in row {last + 2};"):
        read(content.replace("DITTO", '"'))


def test_a_value_of_several_lines_is_read_and_reported(read):
    environment = read(TABLE.assign(note=["Hello,\nall, of, you", *map("n{}".format, range(39))]))
    assert_is_the_table(environment)
    assert "row 2 has a quoted value of 2 lines" in warnings_in(environment)[0]
    swallowed = read(lines(HEADER, *BODY, '1,2,"Oslo,cat', *BODY, '1,2,Lima",dog'))
    assert "row 42 has a quoted value of 42 lines" in warnings_in(swallowed)[0]


@pytest.mark.parametrize(
    ("values", "ambiguous"),
    [
        (["980", "1.250", "-12.400", ""], True),
        (["980", "1.250", "1.25", "3"], False),
        (["980", "1.250", "0.250", "3"], False),
    ],
)
def test_points_that_may_separate_thousands_are_reported(read, values, ambiguous):
    warnings = warnings_in(read(TABLE.assign(price=values * 10).to_csv(index=False, sep=";")))
    assert ["'price' has 1.250 beside 980" in line for line in warnings] == [True] * ambiguous


@pytest.mark.parametrize(("mark", "distinct"), [("-", 3), ("—", 15), ("unknown", 15)])
def test_numbers_among_many_placeholders_stay_numbers(read, mark, distinct):
    values = [mark] * 25 + [row % distinct for row in range(15)]
    with pytest.raises(ValueError, match=f"'v', row 2: '{mark}' is not a number.*--missing"):
        read(TABLE.assign(v=values))
    environment = read(TABLE.assign(v=values), missing=[mark])
    assert environment.x[:, -1].tolist() == [1] * 25 + [0] * 15
    assert environment.encoding.transform(dict(TABLE.iloc[0], v=mark))[-2:].tolist() == [0, 1]


@pytest.mark.parametrize(("written", "said"), [("-999,00", -999), ("-9,9", "-9,9")])
def test_a_number_can_mean_missing(read, written, said):
    content = TABLE.assign(v=[written, "1,5", "2", "3"] * 10).drop(columns="height")
    assert read(content, decimal=",", missing=[said]).x[:, -1].tolist() == [1, 0, 0, 0] * 10


def test_a_few_times_of_day_and_sorted_prices_are_kept(read):
    table = TABLE.assign(slot=["09:00", "18:30"] * 20, price=1000 + np.arange(ROWS) ** 2)
    environment = read(table)
    assert environment.encoding.features == 5 + 2 + 1
    assert "'price' rises" in warnings_in(environment)[0]
    assert not warnings_in(read(table, numbers=["price"]))


@pytest.mark.parametrize(("gap", "kept"), [(1, [""]), ("?", ["?"])])
def test_a_class_called_na_can_be_kept(read, gap, kept):
    table = changed("height", 0, gap).assign(label=["EU", "NA"] * 20)
    with pytest.raises(ValueError, match=rf"row 3: 'NA'.*--missing {re.escape(repr(kept[0]))} \("):
        read(table)
    assert read(table, missing=kept).encoding.arms == ("EU", "NA")


@pytest.mark.parametrize("mark", ["?", ""])
def test_rows_without_a_label_are_counted_and_can_be_left_out(read, mark):
    table = changed("height", 0, mark)
    table.loc[[3, 7, 8], "label"] = mark
    with pytest.raises(ValueError, match=r"3 of 40 rows have none.*--drop-missing label") as caught:
        read(table)
    assert "--missing" not in str(caught.value), "the other columns need that mark"
    environment = read(table, drop_missing=["Label"])
    assert torch.equal(environment.x, read(table.drop([3, 7, 8])).x)
    assert "3 of 40 rows are left out" in environment.describe()
    with pytest.raises(ValueError, match="missing in every row"):
        read(table.assign(label="?"), drop_missing="label")


@pytest.mark.parametrize(
    ("name", "content", "what"),
    [
        ("t.arff", lines("% Pets", "@relation pets", "@data", "1,a"), "Weka ARFF"),
        ("t.txt", lines("@RELATION pets", "@data", "1,a"), "Weka ARFF"),
        ("train.dat", lines("1:2:0.4 | a c", "3:0.5:0.2 | b"), "Vowpal Wabbit"),
        ("train.txt", lines("shared |User a", "0:1:0.5 |Action b"), "Vowpal Wabbit"),
        ("a9a", lines("-1 3:1 11:1 14:1", "+1 5:1 7:1"), "LIBSVM"),
        ("t.json", TABLE.to_json(), "JSON"),
        ("t.xls", b"\xd0\xcf\x11\xe0\xa1\xb1", "spreadsheet"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_another_format_is_named_with_those_that_are_read(read, name, content, what):
    with pytest.raises(ValueError, match=f"looks like a {what}.*CSV.*Parquet.*xlsx"):
        read(content, name=name)


def test_a_workbooks_first_sheet_is_read(read):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter(content := io.BytesIO(), engine="openpyxl") as book:
        TABLE.set_axis(SCATTERED).to_excel(book, startrow=2)
        TABLE.to_excel(book, sheet_name="Notes")
    for settings in ({}, {"skip_rows": 2, "decimal": ","}):
        environment = read(content.getvalue(), name="t.XLSX", **settings)
        assert_is_the_table(environment)
        assert warnings_in(environment) == ["warning: only the first sheet is read, not 'Notes'"]
    with pytest.raises(ValueError, match=r"no column 'kind'.*only the first sheet"):
        read(content.getvalue(), "kind", "t.xlsx")
    with pytest.raises(ValueError, match="'city', row 4"):
        read(content.getvalue(), name="t.xlsx", numbers=["city"], skip_rows=1)


def test_a_workbook_names_the_package_that_it_needs(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ValueError, match="pip install openpyxl"):
        read(b"PK", name="t.xlsx")


PRICES = pd.DataFrame({"x": [0, 1, 5] * 200, "label": [7 * n for n in range(150)] * 4})


def test_a_label_can_be_declared_to_hold_classes(read):
    assert len(read(PRICES, categories=["label"]).encoding.arms) == 150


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
    (lines(HEADER, *BODY[:3], '1,3,",cat', *BODY), {}, "Row 5 is the first with an unmatched"),
    (lines("mass, g;label", "1,5;a", "2;b"), {}, "split at ',', but the rows are separated by ';'"),
    (CLEAN, {"numbers": ["town"]}, "no column 'town'"),
    (CLEAN, {"numbers": ["city"]}, "'city', row 2: .* is not a number"),
    (CLEAN, {"numbers": ["count"], "categories": ["COUNT"]}, "cannot be both"),
    (CLEAN, {"missing": True}, "missing must be a list"),
    (CLEAN, {"name": "text.xlsx"}, "as an Excel workbook|needs openpyxl"),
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


DECLARED = TABLE.assign(
    id=SCATTERED, zip=[1010, 8001, "-", 1010] * 10, label=["EU", "NA"] * 20, paid=[0, 0, 1, 1] * 10
)
UNDERSTOOD = [
    "numeric, standardised (3): 'height', 'count', 'id'",
    "text, one-hot (2): 'city', 'zip'",
    "with missing values (1): 'zip'",
]


@pytest.mark.parametrize("kind", ['"table"', '"risky-mushroom"\nedible = "NA"'])
def test_an_experiment_file_says_what_columns_hold(tmp_path, kind):
    DECLARED.to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "e.toml").write_text(
        f'[environment]\nkind = {kind}\npath = "t.csv"\nlabel = "label"\nignore = ["paid"]\n'
        'numbers = ["id"]\ncategories = ["zip"]\nmissing = ["-"]\n[agents.es]\nkind = "es"\n'
    )
    encoding = building.environment(experiment.load(tmp_path / "e.toml")).encoding
    assert encoding.describe().splitlines() == UNDERSTOOD
    assert encoding == et.TableEncoding.fit(
        DECLARED, ["label", "paid"], encoding.arms, ["id"], ["zip"], ["-"]
    )


@pytest.mark.parametrize(
    "command",
    [
        "run t.csv --label label --ignore paid --steps 2 --runs 2",
        "evaluate t.csv --action label --reward paid --head linear",
    ],
)
def test_flags_say_what_columns_hold(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    DECLARED.to_csv("t.csv", index=False)
    assert main(f"{command} --numbers id --categories zip --missing -".split()) == 0
    assert "\n".join(UNDERSTOOD) in capsys.readouterr().out
    assert main(f"{command} --missing - --drop-missing zip".split()) == 0
    assert "left out, because 'zip' is missing" in capsys.readouterr().out
