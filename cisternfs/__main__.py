from cisternfs.cli import main

main()
