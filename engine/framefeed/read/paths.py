"""Names in any store, as `os.path` has them for local files."""
