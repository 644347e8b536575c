"""`semdec-prep`: from files of problems and solutions to WebDataset shards."""
