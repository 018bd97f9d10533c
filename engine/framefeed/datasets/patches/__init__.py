"""Datasets whose frames are boxes cut from larger arrays.

`opener.py` has `ff.open_patches`. It checks its arguments with `arguments.py`, and `geometry.py`
fits them to each file. formats/boxes.py describes the result, and formats/box_sources.py reads it.
`starts.py` has the field `patch_start`. `files.py` is what a dataset remembers of the cutting, by
which `overlap.py` refuses a split that would leak, with `views.py` for arrays that share bytes.
"""
