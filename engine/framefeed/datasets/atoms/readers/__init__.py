"""The readers of atomistic formats, and what they share. `registry.py` says how to add one.

- A module for each format: `xyz`, `ase_db`, `ase_lmdb`, `ase_traj`, `deepmd_lmdb`,
  `deepmd_systems`, `md17`, `nvalchemi_zarr`, and `hdf5_groups` for SPICE, ANI and MACE.
- For programs' output, which ASE parses: `vasp`, `lammps_dump` and `espresso`, with
  `program_output`. `ase_atoms` makes tables of ASE's `Atoms`, also of those in a user's list.
- For formats with a record for each frame: `records` reads them in groups, and `record_values`
  makes a table of a group. `lmdb_tree`, `ase_json` and `json_arrays` get at the records.
- For formats with arrays whose first axis counts frames: `conformers`.
- For text: `scanning` has the compiled steps that read words and numbers, and `compression`
  opens it.
"""
