"""The interface of an operator family, and one folder for each family."""
