"""Arrays in, a frozen record out. cvxpy and numba live only here."""
