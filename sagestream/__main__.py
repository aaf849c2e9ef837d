from sagestream.cli import main

main(prog_name="sagestream")
