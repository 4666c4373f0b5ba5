"""Files of each released format, against the figures that the release which wrote them reported."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sporestats as ss
from tests.contract.models import every_model
from tests.saved.helpers import collect_figures, edit_document, read_rows

FORMAT_1 = Path(__file__).parent / "format1"
EXPECTED_FILES = sorted(Path(__file__).parent.glob("format*/*.json"))


def assert_same_figures(actual, expected, name=""):
    if isinstance(expected, dict):
        assert list(actual) == list(expected), name
        for key in expected:
            assert_same_figures(actual[key], expected[key], f"{name}/{key}")
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same_figures(actual_item, expected_item, name)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-8, abs=1e-12, nan_ok=True), name
    elif name == "/equation" and expected:
        # The expected text may lack the clipping that surrounds the sum.
        assert expected.partition(" = ")[2] in actual
    else:
        assert actual == expected, name


@pytest.fixture
def path(tmp_path):
    return shutil.copy(FORMAT_1 / "FoBa.spore", tmp_path)


@pytest.mark.parametrize("expected_file", EXPECTED_FILES, ids=lambda p: f"{p.parent.name}-{p.stem}")
def test_a_released_file_reports_the_same_figures(expected_file, tmp_path):
    rows = read_rows(expected_file.with_name("rows.csv"))
    res = ss.load(expected_file.with_suffix(".spore"))
    actual, expected = collect_figures(res, rows), json.loads(expected_file.read_text())
    if expected["variable_pvalues"] is None:
        assert np.isnan(actual["variable_pvalues"]["value"]).all()
        actual["variable_pvalues"] = None
    assert_same_figures(actual, expected)
    res.save(tmp_path / "fit.spore")
    assert str(ss.load(tmp_path / "fit.spore").summary()) == str(res.summary())


@every_model
def test_each_model_loads_from_format_1(case):
    expected = pd.read_csv(FORMAT_1 / "predictions.csv")
    res = ss.load(FORMAT_1 / f"{case.name}.spore")
    np.testing.assert_allclose(res.predict(expected), expected[case.name], rtol=1e-10)
    assert res.nobs == 60 and res.converged and f"{res.cv_error:.3g} (±" in str(res.summary())
    with pytest.raises(ss.SporestatsError, match="training data"):
        _ = res.resid


def test_the_gamma_family_of_format_1_is_relative_loss():
    facts = ss.load(FORMAT_1 / "relative_transforms.spore").summary().tables[0].data
    assert facts[1][:2] == ["Loss, link:", "relative, identity"]


def test_a_failure_to_converge_in_format_1_becomes_a_status(path):
    edit_document(path, lambda document: document["state"]["fit"].update(converged=False))
    assert not ss.load(path).converged and "iteration limit" in str(ss.load(path).summary())


def test_a_skipped_diagnostic_in_format_1_stays_skipped(path):
    skipped = {"omitted": [["stability", "not computed"]]}
    edit_document(path, lambda document: document["state"]["report"].update(skipped))
    assert "Left out to save time: stability" in str(ss.load(path).summary())


def get_spline_state(state):
    return state["recipe"]["ingredients"][1]["expression"]["states"][0]


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.pop("layout"),
        lambda state: state["recipe"]["source"].update(shape=[10**12]),
        lambda state: state["recipe"]["source"].update(shape=[-1]),
        lambda state: state["recipe"]["source"].update(shape=["x", 10**12]),
        lambda state: state["recipe"]["source"].update(dtype="O"),
        lambda state: state["report"].update(stability=None),
        lambda state: get_spline_state(state)[0].__setitem__(1, -(10**9)),
        lambda state: get_spline_state(state).append(["_all_knots", [0.0] * 50_000]),
        lambda state: state["recipe"]["ingredients"][0]["expression"].update(code="open(a)"),
    ],
)
def test_an_edited_file_of_format_1_is_refused(change, path):
    edit_document(path, lambda document: change(document["state"]))
    with pytest.raises(ss.SporestatsError, match="damaged"):
        ss.load(path)
