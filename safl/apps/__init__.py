"""Runs a user's whole Flower app, unedited, on the virtual clock."""
