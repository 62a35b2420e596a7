"""Users' tables and options: read, checked, and named in errors."""
