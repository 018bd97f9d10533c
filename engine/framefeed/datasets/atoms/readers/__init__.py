"""One file for each atomistic format."""
