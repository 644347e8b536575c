from semdec.cli import main

main()
