"""`Dataset`, and the openers that make one.

A `Dataset` (dataset.py) is the public face of its `Contents` (contents.py): a column for each
field, and what is known of the frames as a whole. An opener describes each field as runs (runs.py),
makes columns of them, and reads no frame. The openers are in frames.py, folder.py, reader.py,
synthetic.py, patches/, atoms/ and deepmd/, and open.py picks one by the path.

- Fields: fields.py and ragged.py open them. pairing.py, member_pairs.py and counting_axes.py check
  that those from separate sources belong together.
- New datasets from old: concat.py, columns.py, and splitting.py with split_keys.py.
- Reading with no loader: host_read.py takes some frames on the calling thread, and whole_pass.py
  all of them, on threads of its own.
"""
