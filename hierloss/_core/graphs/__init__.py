"""The mathematics of label graphs and sets of labels, beside that of trees."""
