"""Who runs next on an agent, and on which thread."""
