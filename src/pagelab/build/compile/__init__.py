"""Compile one source tree: settle the recipe, run the build system, and publish the result."""
