"""Reading users' files: for a build, and for `semdec generate --file`."""
