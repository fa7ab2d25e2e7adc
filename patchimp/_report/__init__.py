"""Tables, intervals and figures, from a result alone. Only `plots` loads matplotlib at once.

All that differs between results is in `kinds`, which has one object for each kind of result. The
rest splits a result into facets, asks the kind for their numbers, and ranks or draws them.
"""
