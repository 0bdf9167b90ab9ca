"""A table's encoding, alone and inside an agent."""

import json
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from peek import head_weights

import ensemble_torch as et
from ensemble_torch.tables.coders import MOST_REPORTED

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FRAME = pd.DataFrame(
    {"age": [20, 40, 20, 40], "plan": ["pro", "free", None, "pro"], "spend": [1, 5, None, 3]}
)
SPEND_STD = (8 / 3) ** 0.5


def test_hand_worked_values():
    # age; plan: missing, free, pro; spend, and whether it is missing
    expected = [
        [-1, 0, 0, 1, -2 / SPEND_STD, 0],
        [1, 0, 1, 0, 2 / SPEND_STD, 0],
        [-1, 1, 0, 0, 0, 1],
        [1, 0, 0, 1, 0, 0],
    ]
    np.testing.assert_allclose(et.TableEncoding.fit(FRAME).transform(FRAME), expected)


def test_new_rows_keep_the_fitted_scales_and_an_unseen_category_is_all_zeros():
    new = pd.DataFrame({"spend": [3, 3], "other": 9, "PLAN": ["team", "free"], "age": [70, None]})
    with pytest.warns(UserWarning, match="column 'plan' .* all zeros: 'team'$"):
        x = et.TableEncoding.fit(FRAME).transform(new)
    assert x.tolist() == [[4, 0, 0, 0, 0, 0], [0, 0, 1, 0, 0, 0]]


def test_an_unseen_category_is_reported_once_with_its_near_match():
    encoding = et.TableEncoding.fit(FRAME)
    new = FRAME.assign(plan=["Free", "Pro", "pro", "fre"])
    with pytest.warns(UserWarning) as caught:
        encoding.transform(new)
    message = (
        "column 'plan' has categories that the encoding was not fitted on, which become all zeros: "
        "'Free' (did you mean 'free'?), 'Pro' (did you mean 'pro'?), 'fre' (did you mean 'free'?)"
    )
    assert [str(warning.message) for warning in caught] == [message]
    assert caught[0].filename == __file__
    encoding.transform(new.iloc[0])
    assert encoding.unseen_categories(new) == [message] and encoding.unseen_categories(FRAME) == []
    assert encoding == et.TableEncoding.fit(FRAME)


def test_endless_unseen_categories_fill_neither_the_log_nor_the_memory():
    encoding, sizes = et.TableEncoding.fit(FRAME[["plan"]]), set()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for row in range(5 * MOST_REPORTED):
            encoding.transform({"plan": f"plan {row}"})
            sizes.add(len(pickle.dumps(encoding)))
    assert len(caught) == len(sizes) == MOST_REPORTED
    assert "will not be reported" in str(caught[-1].message)


def test_a_column_that_is_left_out_gives_a_warning():
    frame = FRAME.assign(same=1, day=["2024-03-01", "2024-03-02"] * 2)
    with pytest.warns(UserWarning, match=r"left out.*'same' \(constant\), 'day' \(dates"):
        encoding = et.TableEncoding.fit(frame)
    assert et.TableEncoding.fit(frame, quiet=True) == encoding
    kept = et.TableEncoding.fit(frame, ignore="same", categories="day")
    assert kept.features == encoding.features + 2


def test_what_the_user_said_is_saved_and_holds_for_new_rows():
    frame = pd.DataFrame({"zip": ["01010", "8001"], "region": ["NA", "-"], "spend": [-999.0, 4]})
    fitted = et.TableEncoding.fit(frame, categories=["zip"], missing=["-", -999])
    encoding = et.TableEncoding.from_dict(json.loads(json.dumps(fitted.to_dict())))
    assert encoding == fitted
    # zip: 01010, 8001; region: missing, NA; spend, and whether it is missing
    row = {"zip": 8001.0, "region": "NA", "spend": "-"}
    assert encoding.transform(row).tolist() == [0, 1, 0, 1, 0, 1]
    with pytest.warns(UserWarning, match=r"'1010' \(did you mean '01010'"):
        encoding.transform(row | {"zip": 1010})


def test_a_released_encoding_opens_unchanged():
    column = {"name": "age", "mean": 30.0, "std": 10.0, "flags_missing": True}
    saved = {"columns": [column], "left_out": {"slot": "dates or times"}, "arms": None}
    encoding = et.TableEncoding.from_dict(saved)
    assert encoding.to_dict() == saved and encoding.transform({"age": "NA"}).tolist() == [0, 1]


@pytest.mark.parametrize("spelling", [str, str.upper])
def test_finding_columns_by_name_is_linear(spelling):
    class Row(dict):
        scans = 0

        def keys(self):
            self.scans += 1
            return super().keys()

    frame = pd.DataFrame([[0] * 20, [2] * 20]).add_prefix("c")
    row = Row(frame.rename(columns=spelling).iloc[0])
    assert et.TableEncoding.fit(frame).transform(row).tolist() == [-1] * 20
    assert row.scans == 1


def test_one_row_is_encoded_as_it_is_in_a_frame_whatever_its_types():
    encoding = et.TableEncoding.fit(FRAME)
    for row, expected in enumerate(encoding.transform(FRAME)):
        series = FRAME.iloc[row]
        as_text = {name: f" {value}" for name, value in series.dropna().items()}
        for given in (series, series.to_dict(), dict.fromkeys(FRAME) | as_text):
            np.testing.assert_array_equal(encoding.transform(given), expected)
    for frame in (FRAME.convert_dtypes(), FRAME.astype({"plan": "category"})):
        np.testing.assert_array_equal(encoding.transform(frame), encoding.transform(FRAME))


def test_a_short_list_of_numbers_and_words_is_categories():
    encoding = et.TableEncoding.fit(pd.DataFrame({"doors": ["2", "3", "5 or more"]}))
    assert encoding.transform({"doors": 3.0}).tolist() == [0, 1, 0]


def test_categories_that_look_alike_stay_apart_and_are_reported():
    encoding = et.TableEncoding.fit(pd.DataFrame({"city": ["Oslo", "oslo", "Lima"]}))
    assert encoding.features == 3
    assert "warning: in column 'city', 'Oslo', 'oslo' are separate" in encoding.describe()


def test_it_survives_json():
    encoding = et.TableEncoding.fit(FRAME.assign(same=1), arms=["a", "b"], quiet=True)
    assert et.TableEncoding.from_dict(json.loads(json.dumps(encoding.to_dict()))) == encoding


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.transform({"age": 1, "plan": "pro"}), "no column 'spend'"),
        (lambda e: e.transform(FRAME.assign(age=[1, 2, "old", 4])), "'age', row 2: 'old'"),
        (lambda e: e.transform(FRAME.assign(age=np.inf)), "'age', row 0: 'inf' is infinite"),
        (lambda e: e.transform(FRAME.to_dict("list")), "must hold one value"),
        (lambda e: e.transform([20, "pro", 1]), "expected a DataFrame or a dict"),
        (lambda e: e.fit(FRAME[:0]), "at least one row"),
        (lambda e: e.fit(FRAME[["age", "age"]]), "'age' appears twice"),
        (lambda e: e.fit(FRAME, arms=["a", "a"]), "'a' appears twice"),
        (lambda e: e.fit(FRAME, ignore="height"), "no column 'height'"),
        (lambda e: e.fit(FRAME.assign(tags=[[1], [2], [], []])), "must hold numbers or text"),
        (lambda e: e.fit(FRAME, categories="height"), "no column 'height'"),
        (lambda e: e.fit(FRAME.assign(age=None), numbers="age"), "'age' is empty"),
        (lambda e: e.from_dict({"columns": [{"name": "age"}]}), "not a saved table encoding"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(et.TableEncoding.fit(FRAME))


def offers(rows=300):
    """A log in which "mail" pays for the free plan, "call" for the pro plan, and "wait" never."""
    random = np.random.default_rng(0)
    log = pd.DataFrame(
        {
            "age": random.integers(18, 80, rows),
            "plan": random.choice(["free", "pro"], rows),
            "action": random.choice(["wait", "mail", "call"], rows),
        }
    )
    return log.assign(reward=log.action == log.plan.map({"free": "mail", "pro": "call"}))


@pytest.mark.parametrize("head", [et.LinearHead, et.MLPHead])
def test_an_agent_fits_a_frame_and_keeps_its_encoding_when_saved(head, tmp_path):
    warnings.filterwarnings("ignore", "column 'plan' has categories")
    log = offers()
    encoding = et.TableEncoding.fit(log, ["action", "reward"], arms=["wait", "mail", "call"])
    agent = et.EnsembleSampling(head(encoding.features, 3), members=4, seed=0, encoding=encoding)
    agent.fit(log, "action", "reward").save(tmp_path / "agent")
    loaded = et.load(tmp_path / "agent")
    assert loaded.encoding == encoding

    new = pd.DataFrame({"plan": ["free", "pro", "unseen"], "age": [33, None, 50]})
    assert torch.equal(loaded.predict(new), agent.predict(encoding.transform(new)))
    assert loaded.act(new, exploit=True).action[:2].tolist() == [1, 2]
    decision = loaded.act({"plan": "unseen", "age": 50})
    assert decision.x[1:].tolist() == [0, 0]
    loaded.update(decision, 1.0)
    assert not torch.equal(head_weights(loaded), head_weights(agent))


def test_a_numeric_frame_fits_as_its_arrays_do():
    log = offers(50).assign(plan=lambda log: log.plan == "pro", action=np.arange(50) % 3)
    named, plain = (et.EnsembleSampling(et.LinearHead(2, 3), seed=0) for _ in range(2))
    named.fit(log, "action", "reward")
    plain.fit(log[["age", "plan"]].to_numpy(float), log.action.to_numpy(), log.reward.to_numpy())
    assert torch.equal(named.weights, plain.weights)
