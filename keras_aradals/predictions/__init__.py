"""Reading predictions from a model and its inputs, or from any framework's array."""
