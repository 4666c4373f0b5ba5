"""Small frames, and designs built from them."""

import numpy as np
import pandas as pd

from sporestats.core.families import Gaussian
from sporestats.design import DesignRequest, Formula, build_design_from_formula

GAUSSIAN = Gaussian()


def make_frame(n=60, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "y": rng.normal(size=n),
            "a": rng.normal(size=n),
            "b": rng.uniform(1, 2, n),
            "k": rng.permutation(np.arange(n) % 4 + 1),
            "g": rng.permutation(np.resize(["u", "v", "w"], n)),
            "f": rng.permutation(np.arange(n) % 2 == 0),
        }
    )


def build_design(formula, data, names=None, family=GAUSSIAN, **options):
    return build_design_from_formula(
        Formula(formula, names or {}), data, DesignRequest(family, **options)
    )


def get_columns(design):
    return pd.DataFrame(design.dataset.x, design.index, list(design.layout.column_names))


def rebuild_columns(design, data):
    return design.specification.build_columns(data, range(design.dataset.x.shape[1]))


def has_same_span(a, b):
    a, b = (m / np.maximum(np.abs(m).max(axis=0), 1e-300) for m in map(np.asarray, (a, b)))
    ranks = [np.linalg.matrix_rank(m, tol=1e-8) for m in (a, b, np.hstack([a, b]))]
    return len(set(ranks)) == 1
