"""Datasets. One module for each layout."""
