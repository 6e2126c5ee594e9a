"""`python train.py [key=value ...]` is `hierloss train`. With no arguments it runs the demo."""

import sys

from hierloss._cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
