from relutail.cli import main

main()
