"""The tolerances and size limits that the lasso solvers share."""

# Tolerance on the relative duality gap of a path that is only scored or plotted.
SEARCH_TOLERANCE = 1e-6
# Tolerance on the relative duality gap along a path, far below any statistical error.
PATH_TOLERANCE = 1e-10
# Tolerance on the relative duality gap of a reported fit, the least that float64 reaches reliably.
FINAL_TOLERANCE = 1e-12
# Tolerance: the relative rounding error of a short sum, about ten times machine epsilon.
ROUNDING_ERROR = 2e-15
# Tolerance on a squared pivot, below which a Gram matrix cannot show that a column is independent.
RANK_TOLERANCE = 1e-10
# Limit on the multiplications in one compiled call, so that Ctrl-C is seen within a second.
MAX_OPERATIONS_PER_CALL = 5e8
# Limit on the columns for which call overhead outweighs screening, LAPACK or iterative solves.
SMALL_COLUMN_COUNT = 64
# Limit on the columns for which a Gram matrix is the fastest form, however few the rows.
SMALL_GRAM_SIZE = 300
