"""Files: studies, and the one place where JSON is read and written."""
