"""New rows, later edits, copies and files."""

import base64
import copy
import pickle
import re
import subprocess
import sys
from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import sporestats as ss
from tests.contract.models import CASES, every_model, parametrize_models, simulate_frame

DATA = simulate_frame()
FORMULA = "y ~ center(a) + bs(b, df=3) + g + np.log(c + 9)"
b = DATA.b  # A model must not fall back on this when new data lacks the column.


@cache
def get_fit(name):
    (case,) = (case for case in CASES if case.name == name)
    return case.fit_at_penalties(FORMULA, DATA.assign(secret="classified"))


@every_model
def test_only_a_used_missing_value_gives_nan(case):
    res = case.fit_at_penalties("y ~ .", DATA)
    assert res.selected_variables == ["a", "b", "g"]
    new = DATA[:5].mask(np.eye(5, dtype=bool)).set_axis([3, 3, 1, 1, 1])
    predicted = res.predict(new)
    assert predicted.index.equals(new.index)
    np.testing.assert_allclose(
        predicted, res.fittedvalues[:5].mask([True, True, False, True, False])
    )


@every_model
def test_levels_and_columns_in_any_arrangement(case):
    res = get_fit(case.name)
    for new in (DATA[DATA.g == "w"], DATA.iloc[:, ::-1], DATA[7:8], DATA[res.selected_variables]):
        np.testing.assert_allclose(res.predict(new), res.fittedvalues[new.index])
    with pytest.warns(ss.ExtrapolationWarning, match="'g' holds 'z'"):
        predicted = res.predict(DATA.assign(g=DATA.g.mask(DATA.index == 3, "z")))
    np.testing.assert_allclose(predicted, res.fittedvalues.mask(DATA.index == 3))
    with pytest.raises(ss.SporestatsError, match="no column 'b'"):
        res.predict(DATA.drop(columns="b"))


@every_model
@pytest.mark.parametrize(
    ("term", "value"), [("np.log(b)", -1), ("np.log(b)", 0), ("bs(b, df=3)", 9), ("b", np.inf)]
)
def test_outside_a_domain_is_nan_with_one_warning(case, term, value):
    res = case.fit_at_penalties(f"y ~ a + g + {term}", DATA)
    with pytest.warns(ss.ExtrapolationWarning) as caught:
        predicted = res.predict(DATA.assign(b=DATA.b.mask(DATA.index < 2, value)))
    assert len(caught) == 1 and caught[0].filename == __file__
    np.testing.assert_allclose(predicted, res.fittedvalues.mask(DATA.index < 2))


@every_model
def test_later_edits_change_nothing(case):
    data, weights = DATA.assign(fold=np.arange(48) % 3), DATA.b.to_numpy(copy=True)
    models = [
        case.build("y ~ a + np.log(b) + g", d, weights=w)
        for d, w in ((data, weights), (data.copy(), weights.copy()))
    ]
    data.iloc[:24] = data.iloc[24:].sample(frac=1, random_state=0).to_numpy()
    weights[:] = 1
    res, reference = (model.fit(cv="fold", **case.penalties) for model in models)
    assert res.cv_error == reference.cv_error and res.importance.equals(reference.importance)
    assert res.resid.equals(reference.resid)


@parametrize_models(*CASES[:4])
def test_the_formula_refits_in_statsmodels(case):
    res = get_fit(case.name)
    refit = smf.ols(res.formula, DATA.assign(y=res.fittedvalues)).fit()
    assert refit.df_model == len(res.selected_terms)
    np.testing.assert_allclose(refit.fittedvalues, res.fittedvalues)


@every_model
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v))], ids=["copy", "pickle"]
)
def test_models_and_results_can_be_copied(case, clone):
    res = get_fit(case.name)
    for duplicate in (clone(res), clone(res.model).fit(**case.penalties)):
        assert duplicate.predict(DATA).equals(res.predict(DATA))


LOAD_SCRIPT = """
import pickle, sys, sporestats as ss
data = pickle.load(sys.stdin.buffer)
fits = [ss.load(path) for path in sys.argv[1:]]
outputs = [(res.get_prediction(data).summary_frame(), str(res.summary())) for res in fits]
pickle.dump(outputs, sys.stdout.buffer)
"""


def test_a_new_process_predicts_and_prints_the_same(tmp_path):
    for case in CASES:
        get_fit(case.name).save(tmp_path / case.name)
    command = [sys.executable, "-c", LOAD_SCRIPT, *(str(tmp_path / case.name) for case in CASES)]
    output = subprocess.run(command, input=pickle.dumps(DATA), capture_output=True, check=True)
    for case, (predicted, text) in zip(CASES, pickle.loads(output.stdout), strict=True):
        res, content = get_fit(case.name), (tmp_path / case.name).read_bytes()
        expected = res.get_prediction(DATA).summary_frame()
        pd.testing.assert_frame_equal(predicted, expected, check_exact=True)
        assert text == str(res.summary())
        assert b"secret" not in content and b"classified" not in content
        content += b"".join(map(base64.b64decode, re.findall(rb'"data":"(.*?)"', content)))
        assert res.params.iloc[-1].tobytes() in content
        for values in (DATA.y, DATA.a, DATA.b):
            inner = values.sort_values().to_numpy()[1:-1]
            assert not any(v.tobytes() in content or str(v).encode() in content for v in inner)
