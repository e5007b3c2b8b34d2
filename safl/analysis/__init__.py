"""Metrics and figures. They read only the two tables and the settings."""
