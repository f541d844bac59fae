"""Plain engines with the plugins between them."""
