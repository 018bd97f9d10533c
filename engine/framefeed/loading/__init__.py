"""Feed and Loader, and the engine that drives an executor for them."""
