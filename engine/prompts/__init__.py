"""Messages or tokens to the prompt of each branch."""
