"""Count the instructions that a server runs, with the processor's counters or under valgrind."""
