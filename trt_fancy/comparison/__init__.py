"""How far results are from their reference."""
