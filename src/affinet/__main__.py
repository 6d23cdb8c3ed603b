"""``python -m affinet``."""

from affinet.cli.main import main

if __name__ == "__main__":
    main()
