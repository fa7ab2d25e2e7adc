"""Reuse a network's first layer: a swap changes few channels, and that layer is linear.

``layer(swapped) = layer(own) + layer_on_those_channels(donor - own)``

Each framework reads its model into a `graph`, and runs pieces of it as a `network`. All else is
shared: `fold` simplifies the graph, `origins` finds how far swaps commute with it, `changes` holds
the formula, `pieces` cuts the graph up for each swap and `network_route` takes a feed through
them. `walks` makes one swap after another.

A *value* is an array that passes between a graph's steps. The *head* is the steps that commute with
every swap, such as scaling and cropping, and the *rest* is what must run again after a swap.
"""
