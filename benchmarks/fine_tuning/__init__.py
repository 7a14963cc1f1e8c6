"""Short fine-tunes of pretrained models, and dense models on tables."""
