"""`python -m dragonlite`."""

from dragonlite.cli import main

if __name__ == "__main__":
    main()
