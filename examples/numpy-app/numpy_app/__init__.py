"""Least squares, in the form of Flower's NumPy quickstart."""
