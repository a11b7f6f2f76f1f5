"""The reader of rows, and chat templates."""
