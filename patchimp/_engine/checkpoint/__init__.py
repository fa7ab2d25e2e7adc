"""A run that writes as it goes, and resumes."""
