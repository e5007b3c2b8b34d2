"""Plays one run or many, each on its runtime."""
