"""What users read: summaries as text and HTML, and progress bars."""
