"""Where PostgreSQL's source comes from: a release, or the user's own, with their patches."""
