"""File formats: each says where an array's bytes are, without reading its values.

To add a format, start with `registry.py` and `arrays.py`.

- `resolve.py` turns what a user passes into `StoredArray`s, through the registry for a path.
- `members.py` and `wildcards.py` find the arrays of a container that a `#` selector means.
- Each format has a file or a folder. `images.py` and `zips.py` have what several of them share.
- `blocks/` reads arrays that are stored in compressed blocks, whatever their format.
- `decoders.py` reads the other arrays whose frames are not plain byte ranges.
- `boxes.py` says where patches lie in an array, and `box_sources.py` picks what reads them:
  `spans/` for plain bytes, `blocks/`, or `sliced_boxes.py`.
- `gapped.py` describes an array with gaps as one in blocks, for frames that reach across a gap.
- `whole_arrays.py` joins the pages of a stack into one array, for boxes that reach across them.
"""
