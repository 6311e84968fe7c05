"""The file given to --setup: opening it, running it, and creating the roles and tablespaces it assumes."""
