import numpy as np
import pytest
import statsmodels.api as sm

import sporestats as ss
from tests.calibration import Cell

ROWS = Cell("lasso", 150, 4, signals=2, size=1).draw(0)


def test_the_null_model_includes_the_offset():
    fit = ss.lasso("y ~ x2", ROWS, offset="x0").fit(alpha=0)
    assert fit.rsquared == pytest.approx(np.corrcoef(ROWS.y - ROWS.x0, ROWS.x2)[0, 1] ** 2)


@pytest.mark.parametrize(
    ("noise", "family"), [("binary", sm.families.Binomial()), ("counts", sm.families.Poisson())]
)
def test_likelihoods_with_frequencies_and_an_offset_match_statsmodels(noise, family):
    rows = Cell("lasso", 80, 3, signals=2, noise=noise).draw(0).assign(n=np.arange(80) % 3 + 1)
    fit = ss.lasso("y ~ x0", rows, family=family, offset="x2", freq_weights="n").fit(alpha=0)
    options = {"family": family, "offset": rows.x2, "freq_weights": rows.n}
    full, null = (sm.GLM(rows.y, x, **options).fit() for x in (sm.add_constant(rows.x0), [1] * 80))
    assert (fit.llf, fit.df_resid) == pytest.approx((full.llf, full.df_resid))
    assert fit._training.statistics.null_deviance == pytest.approx(null.deviance)


@pytest.mark.parametrize("column", ["y", "x3"])
def test_the_summary_names_an_outlier(column):
    rows = ROWS.rename(index="row{}".format)
    assert "far from" not in str(ss.lasso("y ~ .", rows).fit().summary(diagnostics=False))
    rows.loc["row17", column] = 60
    assert "Row row17 lies" in str(ss.lasso("y ~ .", rows).fit().summary(diagnostics=False))
