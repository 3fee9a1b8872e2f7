from gmdist.cli import main

main()
