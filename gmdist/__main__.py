from gmdist.cli.commands import main

main()
