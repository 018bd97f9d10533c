"""PtyRAD's command line with the scan streamed: `python -m framefeed.compat.ptyrad run FILE`."""

from ptyrad.cli.entry import main

from framefeed.compat.ptyrad import install

if __name__ == "__main__":
    install()
    main()
