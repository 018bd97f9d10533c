"""From columns and frame numbers to a chunk's extents and jobs. It knows no device."""
