"""What a prediction is: one module for each task, and the flat batch that all other code reads."""
