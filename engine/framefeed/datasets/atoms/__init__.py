"""Atomistic data: `open_atoms`, its readers and its cache, and neighbour lists.

- dataset.py has the opener. docs/architecture.md#atomistic-files follows a file from registry.py
  through readers/ and the parse cache to its fields.
- schema.py says what the keys mean, and absent.py how a missing label is marked.
- neighbors.py and pad_graphs.py are batch transforms, and batch_axes.py tells them what each
  tensor's rows stand for.
"""
