"""Reading tables, and turning their rows into features."""
