"""Patches: windows in time, cubes of a volume, and crops of a token file."""
