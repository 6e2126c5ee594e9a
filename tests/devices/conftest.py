# Importing these registers the simulated device for the whole process, so they only run in one of their own.
collect_ignore = ["on_simulated.py", "simulated.py"]
