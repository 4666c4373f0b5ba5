"""From terms to design columns: each one a product of one column from each of its inputs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from patsy import PatsyError, Sum, Term, Treatment
from patsy.contrasts import code_contrast_matrix
from patsy.redundancy import pick_contrasts_for_term

from sporestats.core.arrays import Floats
from sporestats.core.errors import LimitError, SporestatsError
from sporestats.design.inputs import Input, InputValues
from sporestats.design.limits import MAX_CROSSED_FACTORS, check_built_size


class Part(NamedTuple):
    """A column of a numeric input, or a factor's (level, score) pairs whose score is not 0."""

    input: int
    column: int = 0
    scores: tuple[tuple[int, float], ...] = ()

    @property
    def is_indicator(self) -> bool:
        return len(self.scores) == 1 and self.scores[0][1] == 1


Product = tuple[Part, ...]


class CodedTerm(NamedTuple):
    name: str
    labels: list[str]
    products: list[Product]
    is_factor: bool


def multiply_parts(product: Product, inputs: Sequence[Input], values: Any, out: Floats) -> None:
    """Fill `out` from `values[input]`, in which the code -1 is a missing level."""
    for j, part in enumerate(product):
        value: NDArray[Any] = values[part.input]
        if (levels := inputs[part.input].levels) is None:
            column = value[:, part.column]
        else:
            by_level = np.zeros(len(levels) + 1)
            by_level[-1] = np.nan
            for level, score in part.scores:
                by_level[level] = score
            column = by_level.take(value)
        if j:
            out *= column
        else:
            out[:] = column


def code_terms(
    terms: Mapping[int, tuple[int, ...]],
    inputs: Sequence[InputValues],
    main_effects: set[int],
    intercept: bool,
    sum_coded_interactions: bool,
) -> dict[int, CodedTerm]:
    """Code terms, given as indices of inputs. `main_effects` are numeric terms coded elsewhere."""
    get_columns = cache(lambda j, full, sum_coded: _code_input(inputs[j], j, full, sum_coded))
    blocks = {}
    for t, ranks in _choose_ranks(terms, inputs, main_effects, intercept).items():
        sum_coded = sum_coded_interactions and len(terms[t]) > 1
        blocks[t] = [[get_columns(j, full, sum_coded) for j, full in block] for block in ranks]
    names = {t: ":".join(inputs[j].input.label for j in term) for t, term in terms.items()}
    widths = {t: sum(math.prod(map(len, block)) for block in blocks[t]) for t in terms}
    widest = names[max(widths, key=widths.__getitem__)]
    check_built_size(len(inputs[0].values), sum(widths.values()), f"the term {widest!r}")
    coded = {}
    for t in terms:
        # As in patsy and R, the first input's columns change fastest.
        choices = [p[::-1] for block in blocks[t] for p in itertools.product(*block[::-1])]
        labels = [":".join([label for label, _ in choice]) for choice in choices]
        products = [tuple([part for _, part in choice]) for choice in choices]
        is_factor = len(blocks[t]) == 1 and all(p.is_indicator for ps in products for p in ps)
        coded[t] = CodedTerm(names[t], labels, products, is_factor)
    return coded


def add_reference_level(term: CodedTerm, inputs: Sequence[Input]) -> CodedTerm:
    """Give a treatment-coded factor an indicator of every level, so that any can be selected.

    With two levels, the complement of the one column serves as the reference's indicator.
    """
    if not term.is_factor or len(term.products) < 2 or len(term.products[0]) > 1:
        return term
    input_index = term.products[0][0].input
    levels = list(inputs[input_index].levels or ())
    absent = set(range(len(levels))) - {part.scores[0][0] for (part,) in term.products}
    if len(absent) != 1:
        return term
    labels, products, index = list(term.labels), list(term.products), absent.pop()
    suffix = Treatment().code_with_intercept(levels).column_suffixes[index]
    labels.insert(index, f"{term.name}[T.{suffix[1:]}")
    products.insert(index, (Part(input_index, 0, ((index, 1.0),)),))
    return term._replace(labels=labels, products=products)


def _choose_ranks(
    terms: Mapping[int, tuple[int, ...]],
    inputs: Sequence[InputValues],
    main_effects: set[int],
    intercept: bool,
) -> dict[int, list[list[tuple[int, bool]]]]:
    """Return each term's blocks of (input, is full rank), by patsy's rule against redundancy."""
    numeric = {j for j, source in enumerate(inputs) if source.input.levels is None}
    spanned: dict[frozenset[int], set[Any]] = defaultdict(set)
    for present in [[j] for j in main_effects] + ([[]] if intercept else []):
        pick_contrasts_for_term(Term(present), numeric, spanned[frozenset(present)])
    ranks = {}
    with_factors = {frozenset(numeric & set(t)) for t in terms.values() if not numeric >= set(t)}
    for t in sorted(terms, key=lambda t: len(terms[t])):
        term = terms[t]
        if sum(j not in numeric for j in term) > MAX_CROSSED_FACTORS:
            raise LimitError(
                f"A term crosses more than {MAX_CROSSED_FACTORS} factors, which is the limit. "
                "Combine some of them into one column first."
            )
        margin = frozenset(numeric.intersection(term))
        choices: list[dict[int, bool]] = [{}]
        if margin in with_factors:
            choices = pick_contrasts_for_term(Term(term), numeric, spanned[margin])
        ranks[t] = [
            [(j, full.get(j, True)) for j in term if j in numeric or j in full] for full in choices
        ]
    return ranks


def _code_input(source: InputValues, j: int, full: bool, sum_coded: bool) -> list[tuple[str, Part]]:
    label, width, levels = source.input.label, source.input.width, source.input.levels
    if levels is None:
        return [(label + f"[{k}]" * (width > 1), Part(j, k)) for k in range(width)]
    # A single level keeps its column, to be reported and skipped like any other constant.
    contrast, full = (source.contrast, full) if len(levels) > 1 else (None, True)
    default = Sum if sum_coded and not full else Treatment
    try:
        coding = code_contrast_matrix(full, list(levels), contrast, default)
    except (PatsyError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise SporestatsError(f"The contrast in `{label}` cannot be used: {error}.") from error
    if len(coding.matrix) != len(levels):
        raise SporestatsError(f"The contrast in `{label}` needs a row for each of {levels}.")
    return [
        (label + suffix, Part(j, 0, tuple((k, float(v[k])) for k in np.flatnonzero(v).tolist())))
        for suffix, v in zip(coding.column_suffixes, coding.matrix.T, strict=True)
    ]
