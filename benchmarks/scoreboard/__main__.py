# Spawned workers cannot import a package's __main__, so the code is in run.py.
from benchmarks.scoreboard.run import main

main()
