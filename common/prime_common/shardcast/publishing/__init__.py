"""Getting a version into a store."""
