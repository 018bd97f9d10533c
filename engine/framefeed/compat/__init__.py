"""Stand-ins for the loaders of other packages."""
