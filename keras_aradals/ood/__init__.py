"""Out-of-distribution (OOD) features of a model's hidden layers, and distances on them."""
