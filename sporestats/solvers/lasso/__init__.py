"""The lasso: `problem.build_problem` solves it for data, and `gram` for any quadratic."""
