"""One module for each command. It parses the arguments, calls the library and shows the result."""
