"""What lossd knows of a transformers model. It asks the model's code, and never its config."""
