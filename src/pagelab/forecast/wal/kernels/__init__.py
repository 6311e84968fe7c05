"""The compiled loops over WAL. They may import only from each other, geometry and the storage engine."""
