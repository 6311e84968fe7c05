"""Makes the new cluster from the pages of the source."""
