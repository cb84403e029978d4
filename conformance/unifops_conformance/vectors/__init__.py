"""The cases as plain files, for ports to other languages. ``docs/vectors.md`` specifies the format."""
