"""The tool's side of each operator family, one folder for each."""
