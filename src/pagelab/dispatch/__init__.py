"""Choose the build that a cluster needs, then exec one of its programs.

Every psql and pg_ctl waits for these imports, so this package and those below it use only the parts of the
standard library that load quickly: no dataclasses, pathlib or subprocess.
"""
