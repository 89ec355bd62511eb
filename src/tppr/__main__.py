from tppr.cli import main

main()
