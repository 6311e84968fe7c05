"""Compile one source tree: settle the recipe, run configure and make, and publish the result."""
