"""A study in the formats of other tools. Each module's `render` gives the text."""
