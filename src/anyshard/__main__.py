"""`python -m anyshard`."""

from anyshard.cli import main

if __name__ == "__main__":
    main()
