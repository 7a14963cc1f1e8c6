"""Users' data: batches, class names, and the bins and ids that are attached to labels."""
