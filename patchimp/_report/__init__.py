"""Tables, intervals and figures, from a result alone."""

from patchimp._report.comparison import compare
from patchimp._report.files import save_figure, write_csv
from patchimp._report.plots.colours import feature_colours
from patchimp._report.plots.dependence import plot_dependence
from patchimp._report.plots.patches import plot_patches
from patchimp._report.plots.point_map import plot_map
from patchimp._report.plots.ranking import plot
from patchimp._report.point_values import to_explanation
from patchimp._report.tables import summary

__all__ = [
    "compare",
    "feature_colours",
    "plot",
    "plot_dependence",
    "plot_map",
    "plot_patches",
    "save_figure",
    "summary",
    "to_explanation",
    "write_csv",
]
