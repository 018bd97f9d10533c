"""Where an array's bytes are. One module for each container."""
