"""What goes to a model and what comes back. Nothing here does I/O."""
