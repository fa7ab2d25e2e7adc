"""Share out the difference between two rows' predictions by the gradients between them.

``share of a cell = (own - donor) * mean gradient on the straight path from donor to own``

`gradient_route` takes a feed through that formula. `path` finds the mean gradient in any
framework's tensors, `torch` and `keras` differentiate, `reading` follows what is scored, and
`sums` adds up the shares.
"""
