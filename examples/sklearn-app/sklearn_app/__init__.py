"""Logistic regression on digits, in the form of Flower's scikit-learn quickstart."""
