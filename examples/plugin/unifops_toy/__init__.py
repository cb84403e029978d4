"""A unifops plugin in a package of its own. The entry points in pyproject.toml are all that unifops sees."""
