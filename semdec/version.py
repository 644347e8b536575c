"""The version of semdec. pyproject.toml reads it from here, so it is right even where installed metadata is stale."""

__version__ = "0.5.0"
