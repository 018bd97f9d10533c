"""The read routes, which fetch a plan's extents, and the DALI transport."""
