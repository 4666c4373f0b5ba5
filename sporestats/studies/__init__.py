"""Studies that fit many models: comparisons and recovery rates."""
