# Scaled numeric features, which makes the method a linear model.
kind: linear
components: 1024  # sparse rows with more used columns are projected on this many directions
