"""A model's problems and how often it runs each: recording them, their file, and tuning them."""
