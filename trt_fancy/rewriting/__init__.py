"""From a model to the same model with plugin nodes, in the chosen precision."""
