"""What there is to learn about data and machines: statistics, inspection and the doctor.

- `statistics` makes a pass over one field, and `moments` has its arithmetic. `atom_statistics`
  makes one over atoms.
- `inspection` and `atom_summary` describe a dataset for `framefeed inspect`.
- `doctor` describes the machine, and `gpu_checks` compares its GPU with the CPU.
"""
