"""Check a call, and turn it into a job."""
