"""Link a build's server and libraries again in another order: the same code in another layout."""
