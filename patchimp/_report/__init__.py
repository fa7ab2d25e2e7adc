"""Tables, intervals and figures, from a result alone. Only `plots` loads matplotlib at once."""
