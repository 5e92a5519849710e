from mpkspec.cli.entry import main

main()
