"""Choose the build that a cluster needs, then become one of its programs.

Every psql and pg_ctl pays for these imports, so the package and what it uses keep to the cheap parts of the
standard library: no dataclasses, pathlib or subprocess.
"""
