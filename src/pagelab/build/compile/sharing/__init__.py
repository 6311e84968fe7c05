"""Compile a second block size from the objects of the first, where the size cannot matter to them."""
