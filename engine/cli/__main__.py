from contrafuse.cli import main

main()
