"""The figures. Sizes are in inches, and the sizes of text in points.

A *series* is one ranking in a figure, a *panel* is one of its axes, and a *mark* is anything that
stands for a number. Nothing here asks which method made a result: its kind says what to draw.
"""
