"""Tables and arrays to the store, and the store to disk and back."""
