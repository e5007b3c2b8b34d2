"""What the notebooks call: the papers' designs, their published values, claims and reports."""
