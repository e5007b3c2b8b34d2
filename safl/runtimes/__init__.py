"""Starts Ray and Flower's own servers, under a guard."""
