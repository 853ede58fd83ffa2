"""`python -m jaxgamma` is the `jaxgamma` command."""

from jaxgamma.cli import main

if __name__ == "__main__":
    main()
