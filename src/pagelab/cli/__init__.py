"""The command line: each module parses, calls the library and shows the result."""
