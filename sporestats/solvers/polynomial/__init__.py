"""Polynomial terms: which are allowed, and how to score them without storing them all."""
