from framefeed.cli.main import main

main()
