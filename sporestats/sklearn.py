"""Any model inside scikit-learn's tools. Needs scikit-learn: the ``sklearn`` extra."""

import inspect
import re
from contextlib import suppress
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import ClassifierTags, Tags, assert_all_finite
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from sporestats.core.errors import OptionError, SporestatsError
from sporestats.core.families import resolve_families
from sporestats.design import Formula
from sporestats.design.syntax import parse_column_name, translate_r_tokens
from sporestats.design.tables import convert_to_matrix, generate_names, read_named_table
from sporestats.model import RunOptions


def _is_binary(estimator: "FormulaEstimator") -> bool:
    with suppress(OptionError):  # `fit` reports an invalid family.
        return resolve_families(getattr(estimator, "family", "gaussian"))[0].is_binary
    return False


class FormulaEstimator(RegressorMixin, BaseEstimator):
    """A scikit-learn estimator: a classifier if ``family="binomial"``, else a regressor.

    Parameters
    ----------
    model : class or function
        Such as ``ss.Lasso`` or ``ss.lasso``.
    formula : str
        Its left side is a plain name that stands for `fit`'s `y`; without `y`, it is evaluated
        on `X`. An array's columns are ``x1, x2, ...``. It may use the functions and constants
        that are visible where the estimator is created.
    **options
        The model's constructor options and `fit` options, all open to `GridSearchCV`.

    Attributes
    ----------
    results_ : Results
        The fit, with its summary.

    Notes
    -----
    `check_estimator` passes, with one expected failure when a penalty is tuned: `sample_weight`
    is a precision, so unlike a repeated row, a weighted row falls in a single fold.

    Examples
    --------
    >>> import sporestats as ss
    >>> from sklearn.model_selection import GridSearchCV
    >>> runs = ss.load_runtimes()
    >>> estimator = FormulaEstimator(ss.lasso, "seconds ~ .")
    >>> search = GridSearchCV(estimator, {"alpha": [1.0, 1e-4]})
    >>> search.fit(runs.drop(columns="seconds"), runs["seconds"]).best_params_
    {'alpha': 0.0001}
    """

    model: Any
    formula: str
    _column_names: list[Any]
    _has_names: bool

    def __init__(self, model: Any, formula: str = "y ~ .", **options: Any) -> None:
        self._options: dict[str, Any] = {}
        self._namespace: dict[str, Any] = {}
        self.set_params(model=model, formula=formula, **options)

    def __getattr__(self, name: str) -> Any:
        """Expose the options, which scikit-learn allows as attributes only if they are named."""
        if name in (options := vars(self).get("_options", ())):
            return options[name]
        return object.__getattribute__(self, name)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("model", "formula", *self._options)}

    def set_params(self, **params: Any) -> Self:
        options = {k: v for k, v in params.items() if k not in ("model", "formula")}
        self._options = self._options | options
        for name in params.keys() - (options.keys() - vars(self).keys()):
            setattr(self, name, params[name])
        self._namespace = self._capture_namespace()
        return self

    def __sklearn_clone__(self) -> Self:
        clone = super().__sklearn_clone__()
        clone._namespace = self._namespace
        return clone

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        options = "".join(f", {name}={getattr(self, name)!r}" for name in self._options)
        name = getattr(self._model_class, "__name__", self.model)
        return f"FormulaEstimator({name}, {self.formula!r}{options})"

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model. `sample_weight` is its `weights` option, by position."""
        data, text, model = self._read_frame(X, reset=True), self.formula, self._model_class
        options = {option: getattr(self, option) for option in self._options}
        left, _, right = text.partition("~")
        name = parse_column_name(translate_r_tokens(left.strip()), ())
        if y is None and read_named_table(X) is None:
            raise SporestatsError("An array X requires y to be passed, but the target y is None.")
        if y is None and _is_binary(self):
            y, self.classes_ = data.get(name), np.array([False, True])
        if y is not None:
            if name is None:
                raise SporestatsError(
                    f"With y given, the formula's left side must be a plain name, not "
                    f"{left.strip()!r}: scores compare predictions with y, so transform y itself."
                )
            y = column_or_1d(y, warn=True)
            while name in data and not pd.Series(data[name].to_numpy()).equals(pd.Series(y)):
                name += "_"  # A predictor has the response's name.
            data = data.assign(**{name: self._encode_classes(y) if _is_binary(self) else y})
            text = f"Q({name!r}) ~{right}"
        if sample_weight is not None:
            options["weights"] = np.asarray(sample_weight)
        fit_names = {*inspect.signature(model.fit).parameters, *RunOptions.__annotations__}
        fit_options = {option: options.pop(option) for option in fit_names & options.keys()}
        formula = Formula(text, self._capture_namespace())
        self.results_ = model.from_formula(formula, data, **options).fit(**fit_options)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return means or classes, with NaN where a used value is missing or unseen."""
        mean = self._predict_mean(X)
        if not _is_binary(self):
            return mean
        classes, is_missing = self.classes_[(mean > 0.5).astype(int)], np.isnan(mean)
        return pd.Series(classes).mask(is_missing).to_numpy() if is_missing.any() else classes

    @available_if(_is_binary)
    def predict_proba(self, X: Any) -> np.ndarray:
        mean = self._predict_mean(X)
        return np.column_stack([1 - mean, mean])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy for a classifier, and R² otherwise."""
        mixin = ClassifierMixin if _is_binary(self) else RegressorMixin
        return mixin.score(self, X, y, sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        if _is_binary(self):
            tags.estimator_type, tags.regressor_tags = "classifier", None
            tags.classifier_tags = ClassifierTags(multi_class=False)
        return tags

    @property
    def _model_class(self) -> Any:
        return getattr(self.model, "__self__", self.model)

    def _capture_namespace(self) -> dict[str, Any]:
        """Return the names captured so far, and others in the formula that the caller can see."""
        text = re.sub(r"^[^(]*~", "", str(self.formula))  # A variable named like `y` is data.
        return {**Formula.from_caller(text, ("sklearn", "joblib")).namespace, **self._namespace}

    def _read_frame(self, X: Any, reset: bool) -> pd.DataFrame:
        """Read a frame by name if `fit` had names too, and anything else by position."""
        table = read_named_table(X)
        if table and (reset or self._has_names):
            frame = table.frame
            if reset:
                validate_data(self, frame, skip_check_array=True)
        else:
            checks = {"dtype": None, "accept_sparse": True, "ensure_all_finite": False}
            X = validate_data(self, table.frame if table else X, reset=reset, **checks)
            names = generate_names(X.shape[1]) if reset else self._column_names
            frame = pd.DataFrame(convert_to_matrix(X, "X"), columns=names, copy=False)
        if reset:
            self._column_names, self._has_names = list(frame.columns), table is not None
        return frame

    def _encode_classes(self, y: np.ndarray) -> np.ndarray:
        assert_all_finite(y, allow_nan=True, input_name="y")
        check_classification_targets(y[~pd.isna(y)])
        codes, self.classes_ = pd.factorize(y, sort=True)
        if (count := len(self.classes_)) != 2:
            raise SporestatsError(
                f"Only binary classification is supported. y has {count} class{'es' * (count > 1)}."
            )
        return np.where(codes < 0, np.nan, codes)

    def _predict_mean(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "results_")
        return np.asarray(self.results_.predict(self._read_frame(X, reset=False)))
