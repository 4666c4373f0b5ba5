"""Format 2 of a saved fit: every key of the JSON document, with its type and range.

These declarations are the format, and name no internal class: `mapping` converts. A change to
them needs a new `VERSION` and a step in `migration`.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

FORMAT = "sporestats"
# Limit on the formats that this release reads, and the one that it writes.
VERSION = 2
# Limit on a term's power, which is evaluated by repeated multiplication; models stop at 30.
_MAX_POWER = 100

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Names = tuple[str, ...]
# A user's label or constant, a table's column or a transform's state, as `values` encodes it.
Value = Any


class Record(Struct, forbid_unknown_fields=True):
    """A JSON object that has only the declared keys."""


class Array(Record):
    """`data` is in row-major order, and base64 in the document."""

    shape: Annotated[tuple[Count, ...], Meta(max_length=2)]
    data: bytes
    dtype: Literal["<f8", "<i8", "|b1"]


class Vector(Array):
    shape: tuple[Count]
    dtype: Literal["<f8"] = "<f8"


class Matrix(Array):
    shape: tuple[Count, Count]
    dtype: Literal["<f8"] = "<f8"


class Indices(Array):
    shape: tuple[Count]
    dtype: Literal["<i8"] = "<i8"


class Flags(Array):
    shape: tuple[Count]
    dtype: Literal["|b1"] = "|b1"


class Factor(Struct, array_like=True, forbid_unknown_fields=True):
    """A JSON array."""

    column: Count
    transform: str
    power: Annotated[int, Meta(ge=1, le=_MAX_POWER)]
    origin: float = 0.0


# The intercept has no factors.
Term = tuple[Factor, ...]


class Equation(Record, tag="equation"):
    intercept: float
    monomials: tuple[Term, ...]
    coefficients: Vector
    bounds: tuple[float, float]
    term_bounds: Matrix | None = None


class Encoding(Record):
    columns: Indices
    terms: Indices
    factors: Indices
    centre: Vector
    scale: Vector


class Component(Record):
    kernel: str
    amplitude: float
    rates: Vector


class KernelExpansion(Record, tag="kernel"):
    kernel: str
    gamma: float
    weights: Vector
    encoding: Encoding
    rows: Matrix
    coefficients: Vector
    intercept: float
    components: tuple[Component, ...] = ()


class Family(Record):
    """`parameters` are those of the deviance, such as Huber's `threshold`."""

    name: str
    link: str
    parameters: dict[str, float]


class CoefficientPath(Record):
    axis_name: str
    axis: Vector
    labels: Names
    coefficients: Matrix
    chosen: float


class Fit(Record):
    predictor: Equation | KernelExpansion
    family: Family
    df: float
    status: Literal["converged", "iteration_limit", "line_search_failed"]
    objective: float
    optimality: float
    penalties: dict[str, Value]
    facts: dict[str, str]
    notes: Names
    tuning: dict[str, Value]
    history: dict[str, Value]
    path: CoefficientPath | None
    screened: tuple[Count, ...]
    rows: tuple[Count, ...]
    outliers: tuple[Count, ...]


class Layout(Record):
    column_names: Names
    term_names: Names
    term_of_column: Indices
    is_factor: Flags
    kept: Flags
    intercept: bool


class Expression(Record):
    code: str
    variables: Names
    label_variables: Names
    from_numpy: dict[str, str]
    functions: Names
    constants: dict[str, Value]
    states: tuple[dict[str, Value], ...]


class Input(Record):
    label: str
    expression: Expression | None
    levels: tuple[Value, ...] | None
    width: Positive
    levels_are_text: bool
    needs_floats: bool


class Part(Record):
    input: Count
    column: Count
    scores: tuple[tuple[Count, float], ...]


class Specification(Record):
    """`storage` is 0 for float64, 1 for integer, 2 for another numeric type, 3 for any other."""

    all_variables: Names
    storage: Indices
    source: Indices
    products: dict[int, Annotated[tuple[Part, ...], Meta(min_length=1)]]
    inputs: tuple[Input, ...]
    response: str
    intercept: bool
    has_offset: bool
    offset_name: str | None
    matrix_names: Annotated[Names, Meta(min_length=1)] | None
    intercept_index: Count | None
    integer_labels: tuple[Annotated[str, Meta(pattern=r"^(0|-?[1-9][0-9]*)$")], ...]
    shadowed: Names
    has_exposure: bool = False
    exposure_name: str | None = None
    offset_inputs: tuple[Count, ...] = ()
    weight_names: dict[Literal["weights", "freq_weights"], str] = {}
    response_input: Input | None = None


class Statistics(Record):
    response: str
    event: str | None
    observation_count: Positive
    dropped_count: Count
    group_count: Count | None
    ssr: float
    tss: float
    variance: float
    deviance: float
    null_deviance: float
    llf: float
    digits: Annotated[int, Meta(ge=1, le=17)]
    ranges: dict[str, tuple[float, float]]
    rows: tuple[Value, ...]
    notes: Names


class Spread(Record):
    """A source is a design column, or -1 for the predicted mean."""

    sources: Indices
    knots: Matrix
    slopes: Vector
    weight_power: float
    quantiles: Vector


class Leverage(Record):
    is_measured: Flags
    centre: Vector
    whitening: Matrix


class Coverage(Record):
    limits: dict[str, tuple[float, float]]
    leverage: Leverage | None


class KernelPosterior(Record):
    landmarks: Indices
    mean: Vector
    root: Matrix
    amplitude: float
    dof: float


class RowUncertainty(Record):
    equation: Equation
    centre: Vector
    axes: Matrix
    variances: Vector
    dofs: Vector
    row_variance: float
    is_relative: bool


class CrossValidation(Record):
    error: float
    std_err: float
    quantiles: Vector
    cluster_count: Count
    null_error: float = float("nan")
    spreads: tuple[Spread, ...] = ()
    metrics: dict[str, float] = {}


class Tests(Record):
    estimate: Matrix
    std_err: Matrix
    dof: Matrix
    multiplicity: Matrix
    lower_slope: Matrix | None = None
    upper_slope: Matrix | None = None
    is_intersection: bool = False


class VariableTests(Record):
    variables: Names
    pvalues: Vector
    multiplicity: Vector


class Inference(Record):
    method: Literal["debiased", "desparsified", "simultaneous", "split", "naive"]
    terms: tuple[Term, ...]
    term_tests: Tests
    variables: Names
    variable_tests: Tests | None


class Stability(Record):
    resample_count: Positive
    candidate_count: Count
    variables: Names
    frequency: Vector
    stand_ins: dict[str, Names]


class CredibleSets(Record):
    sets: tuple[Annotated[Names, Meta(min_length=1)], ...]
    probabilities: Vector
    inclusion: dict[str, float]


class Report(Record):
    """`omitted` gives the reason why each absent part is not estimable, or null if skipped."""

    statistics: Statistics
    importance: dict[str, float]
    cross_validation: CrossValidation | None
    inference: Inference | None
    stability: Stability | None
    omitted: dict[
        Literal["cross_validation", "inference", "variable_tests", "stability", "credible_sets"],
        str | None,
    ]
    notes: Names = ()
    variable_tests: VariableTests | None = None
    coverage: Coverage | None = None
    uncertainty: RowUncertainty | None = None
    kernel_posterior: KernelPosterior | None = None
    credible_sets: CredibleSets | None = None


class State(Record):
    kind: Literal["linear", "polynomial", "kernel"]
    title: str
    fit: Fit
    layout: Layout
    specification: Specification
    report: Report
