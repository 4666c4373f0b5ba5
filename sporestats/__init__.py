"""Sparse regression: which variables matter, in what form, and how far to trust that."""

from sporestats.core.errors import (
    ConvergenceWarning,
    ExtrapolationWarning,
    LimitError,
    SporestatsError,
)
from sporestats.datasets import load_cessation, load_mortality, load_runtimes
from sporestats.diagnostics.conditions import recovery_conditions
from sporestats.io.benchmarks import read_google_benchmark, read_hyperfine, read_pytest_benchmark
from sporestats.methods.dosk.model import DOSK, dosk
from sporestats.methods.lasso.model import Lasso, lasso
from sporestats.methods.spore_lasso.model import SporeLasso, spore_lasso
from sporestats.methods.stepwise.foba import FoBa, foba
from sporestats.methods.stepwise.spore_foba import SporeFoBa, spore_foba
from sporestats.results.hypotheses import summary_col
from sporestats.results.serialization.archive import load
from sporestats.studies.compare import compare
from sporestats.studies.recovery import recovery_study

__all__ = [
    "ConvergenceWarning",
    "DOSK",
    "ExtrapolationWarning",
    "FoBa",
    "Lasso",
    "LimitError",
    "SporeFoBa",
    "SporeLasso",
    "SporestatsError",
    "compare",
    "dosk",
    "foba",
    "lasso",
    "load",
    "load_cessation",
    "load_mortality",
    "load_runtimes",
    "read_google_benchmark",
    "read_hyperfine",
    "read_pytest_benchmark",
    "recovery_conditions",
    "recovery_study",
    "spore_foba",
    "spore_lasso",
    "summary_col",
]
