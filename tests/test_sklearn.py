import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier
from sklearn.linear_model import Lasso
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import sporestats as ss
from sporestats.core.families import Binomial
from sporestats.sklearn import FormulaEstimator
from tests.calibration import Cell

ROWS = Cell("lasso", 90, 4, signals=2, size=1).draw(0)
X, Y = ROWS.drop(columns="y"), ROWS.y


@pytest.mark.parametrize("inputs", [X, X.to_numpy()])
def test_scores_match_scikit_learns_lasso(inputs):
    ours = FormulaEstimator(ss.Lasso, "y ~ .", standardize=False, alpha=0.1)
    theirs = Lasso(0.1, tol=1e-12)
    assert_allclose(cross_val_score(ours, inputs, Y), cross_val_score(theirs, inputs, Y))


def test_grid_search_reaches_constructor_options_and_the_model():
    estimator = FormulaEstimator(ss.spore_foba, "y ~ .")
    search = GridSearchCV(estimator, {"degree": [1, 2]}, cv=3).fit(X, Y + 3 * X.x1**2)
    assert "x1^2" in search.best_estimator_.results_.selected_terms
    assert clone(search.best_estimator_).get_params() == estimator.get_params() | {"degree": 2}


def test_a_binomial_model_is_a_classifier():
    estimator = FormulaEstimator(ss.lasso, "y ~ .", family="binomial", alpha=0.02)
    labels = np.where(Y > 0, "up", "down")
    assert is_classifier(estimator)
    assert cross_val_score(estimator, X, labels, scoring="roc_auc").mean() > 0.8
    assert estimator.fit(X, labels).score(X, labels) > 0.75


def test_a_transformed_response_is_refused_when_y_is_given():
    with pytest.raises(ss.SporestatsError, match="transform y itself"):
        FormulaEstimator(ss.lasso, "np.exp(y) ~ .").fit(X, Y)


TUNED_WEIGHTS = dict.fromkeys(
    [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")],
    "sample_weight is a precision: a weighted row falls in one fold, repeated rows in several",
)


@pytest.mark.filterwarnings("ignore::sporestats.core.errors.ExtrapolationWarning")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("options", [{"alpha": 0.01}, {}], ids=["given", "tuned"])
def test_the_estimator_passes_scikit_learns_checks(family, options):
    estimator = FormulaEstimator(ss.lasso, family=family, **options)
    check_estimator(estimator, expected_failed_checks={} if options else TUNED_WEIGHTS)


def test_a_family_instance_decides_the_kind_of_estimator():
    assert is_classifier(FormulaEstimator(ss.foba, family=Binomial()))
    assert not is_classifier(FormulaEstimator(ss.foba, family="poisson"))


def test_a_predictor_may_have_the_responses_name():
    estimator = FormulaEstimator(ss.lasso, alpha=0)
    expected = clone(estimator).fit(X, Y).predict(X)
    for inputs in (X.rename(columns={"x0": "y"}), ROWS):
        assert_allclose(estimator.fit(inputs, Y).predict(inputs), expected)
    assert_allclose(estimator.fit(ROWS).predict(X), expected)


def test_frames_are_read_by_name_and_arrays_by_position():
    estimator = FormulaEstimator(ss.lasso, alpha=0.1).fit(X, Y)
    assert_allclose(estimator.predict(X.iloc[:, ::-1]), estimator.results_.fittedvalues)
    with pytest.warns(UserWarning, match="feature names"):
        assert_allclose(estimator.predict(X.to_numpy()), estimator.results_.fittedvalues)
    with pytest.raises(ValueError, match="5 features"):
        estimator.fit(X.to_numpy(), Y).predict(ROWS.to_numpy())


@pytest.mark.filterwarnings("ignore::sporestats.core.errors.ExtrapolationWarning")
def test_a_row_with_a_missing_value_has_no_class():
    estimator = FormulaEstimator(ss.lasso, "up ~ x0", family="binomial", alpha=0)
    estimator.fit(X.assign(up=np.where(Y > 0, "yes", "no")))
    predicted = estimator.predict({"x0": [-9, np.nan, 9]})
    assert predicted[::2].tolist() == ["no", "yes"] and np.isnan(predicted[1])


def test_the_formulas_names_survive_cloning_and_pickling():
    def build_pipeline():
        power = 3  # noqa: F841
        return make_pipeline(FormulaEstimator(ss.lasso, "y ~ I(np.abs(x0)**power)", alpha=0))

    pipeline = clone(pickle.loads(pickle.dumps(build_pipeline())))
    assert_allclose(pipeline.fit(X, X.x0.abs() ** 3).predict(X), X.x0.abs() ** 3, atol=1e-8)
