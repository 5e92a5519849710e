from mpkspec.cli.app import main

main()
