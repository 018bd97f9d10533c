"""What every part needs: errors, types, indices, threads, memory and optional imports."""
