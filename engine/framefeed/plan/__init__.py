"""From columns and frame numbers to a chunk's extents and jobs. It knows no device.

column.py says where a field's frames are, and selection.py picks some of them. spec.py flattens a
dataset's columns into tables once, from which chunk.py plans each chunk with the loops of loops.py.
crops.py has a spec read less of the frames that a `Crop` comes first for.
"""
