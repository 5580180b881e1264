"""Each op's contract and torch definition, and the choice of backend."""
