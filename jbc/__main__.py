from jbc.cli.main import main

main(prog_name="jbc")
