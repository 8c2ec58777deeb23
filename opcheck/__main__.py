from opcheck.cli import main

main()
