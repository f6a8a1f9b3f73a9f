from jbayes.cli import main

main()
