"""Data that ships with the package."""

from pathlib import Path

import pandas as pd


def load_runtimes() -> pd.DataFrame:
    """Measured run times of a text indexing and search job on 1,200 inputs.

    The job tokenises documents, builds an inverted index, compresses its vocabulary, ranks
    the documents for each query and completes prefixes. ``measure_runtimes.py``, beside this
    file, is the job and the script that timed it (CPython 3.11 on an AMD EPYC core).

    Returns
    -------
    DataFrame
        33 input properties, options and execution counters, most of them irrelevant or
        redundant, and the response ``seconds``: the least CPU time of five runs.

    Examples
    --------
    >>> import sporestats as ss
    >>> ss.load_runtimes().shape
    (1200, 34)
    """
    return pd.read_csv(Path(__file__).with_name("runtimes.csv"))


def load_mortality() -> pd.DataFrame:
    """Death by 1992 of 1,629 US smokers who were examined in 1971-75 and traced in 1982.

    The source is the NHANES I Epidemiologic Follow-up Study (NHEFS) of the US National Center for
    Health Statistics, which is in the public domain. The cohort is Hernán and Robins' extract for
    "Causal Inference: What If", as distributed in the R package causaldata. Columns are renamed,
    and ``bmi`` is derived from height and weight.

    Returns
    -------
    DataFrame
        ``death`` and 15 predictors from the first examination. ``cigarettes`` is the number a
        day, ``cholesterol`` is in mg/dL, and a diagnosis or medication is 1 if ever reported.

    Examples
    --------
    >>> import sporestats as ss
    >>> ss.load_mortality().shape
    (1629, 16)
    """
    return pd.read_csv(Path(__file__).with_name("mortality.csv"))


def load_cessation() -> pd.DataFrame:
    """Weight change by 1982 of the 1,566 smokers of `load_mortality` who were weighed again.

    The source and the extract are the same. Columns are renamed, and measurements are rounded.

    Returns
    -------
    DataFrame
        ``weight_gain`` in kg, ``quit`` (1 for those who had stopped smoking by 1982), and 16
        covariates from the first examination, with ``weight`` in kg and ``height`` in cm.

    Examples
    --------
    >>> import sporestats as ss
    >>> ss.load_cessation().shape
    (1566, 18)
    """
    return pd.read_csv(Path(__file__).with_name("cessation.csv"))
