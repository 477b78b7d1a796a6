from spikeline_server.cli import main

main()
