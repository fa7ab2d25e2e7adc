"""The job of a question put to points: spans of rows to predict, and then slabs to reduce."""
