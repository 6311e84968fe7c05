"""The command line. To add a command, write a module in `commands`, and list it in `overview`."""
