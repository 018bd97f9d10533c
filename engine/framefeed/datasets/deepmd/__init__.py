"""DeePMD-kit's systems: npy and HDF5, plain and of mixed type."""
