"""`python -m hierloss`, which is also how `torchrun -m hierloss train` starts."""

from hierloss._cli import main

if __name__ == "__main__":
    raise SystemExit(main())
