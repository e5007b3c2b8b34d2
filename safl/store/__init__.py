"""Finished runs on disk, and whether they are still current."""
