"""One directory for each method: its model class, its procedure and its private solvers."""
