"""Run the command line as ``python -m fedrobust``."""

from fedrobust.cli import main

if __name__ == "__main__":
    main()
