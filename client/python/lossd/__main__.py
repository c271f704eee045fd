"""`python -m lossd` is the command `lossd`."""

from lossd.cli import main

if __name__ == "__main__":
    main()
