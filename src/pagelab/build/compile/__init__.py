"""Compiles one source tree: the recipe, the compiler, make, and publishing the result."""
