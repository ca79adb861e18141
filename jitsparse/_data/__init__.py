"""Datasets, samplers, collation and the loader."""
