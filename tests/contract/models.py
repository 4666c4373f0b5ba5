"""The five models, fixed penalties for each, and data that all of them can fit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest

import sporestats as ss


class Case(NamedTuple):
    cls: Callable[..., Any]
    penalties: dict[str, float]
    options: dict[str, Any] = {}

    @property
    def name(self):
        return self.cls.__name__

    def fit_default(self, formula, data, **options):
        """Fit with the default options, as most users do."""
        return self.cls.from_formula(formula, data, **options).fit()

    def build(self, formula, data, **options):
        return self.cls.from_formula(formula, data, **self.options, **options)

    def fit_at_penalties(self, formula, data, **options):
        """Fit without tuning."""
        return self.build(formula, data, **options).fit(**self.penalties)


LASSO = Case(ss.Lasso, {"alpha": 0.1})
FOBA = Case(ss.FoBa, {"max_terms": 3, "epsilon": 1.0})
SPORE_LASSO = Case(ss.SporeLasso, {"screen_alpha": 0.1, "alpha": 0.02}, {"degree": 2})
SPORE_FOBA = Case(ss.SporeFoBa, {"max_terms": 4, "epsilon": 1.0}, {"degree": 2})
DOSK = Case(
    ss.DOSK,
    {"row_penalty": 0.0, "variable_penalty": 0.02, "ridge_penalty": 0.01},
    {"kernel": "gaussian", "gamma": 0.1},
)
CASES = [LASSO, FOBA, SPORE_LASSO, SPORE_FOBA, DOSK]


def parametrize_models(*cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


every_model = parametrize_models(*CASES)


def simulate_frame(n=48, seed=0):
    """y depends on a, b and the level "w" of g, and not on c."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "a": rng.normal(size=n),
            "b": rng.uniform(1, 4, n),
            "c": rng.normal(size=n),
            "g": rng.permutation(np.resize(["u", "v", "w"], n)),
        }
    )
    noise = rng.normal(0, 0.2, n)
    return data.assign(y=20 + 3 * data.a + 2 * data.b + 4 * (data.g == "w") + noise)


def assert_same_fit(res, other, rtol=1e-7):
    assert res.selected_terms == other.selected_terms
    np.testing.assert_allclose(res.fittedvalues, other.fittedvalues, rtol=rtol)


def get_summary_text(res, diagnostics=False):
    return " ".join(str(res.summary(diagnostics=diagnostics)).split())
